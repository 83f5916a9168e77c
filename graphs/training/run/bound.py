"""Runs a graph whose weights and state are inputs and outputs bound to buffers."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from ortgrad.graphs.passes.pipeline import optimize
from ortgrad.graphs.runtime.arrays import to_feed
from ortgrad.graphs.runtime.fallbacks import cpu_fallbacks
from ortgrad.graphs.runtime.runner import Runner, checked_threads, session_options
from ortgrad.graphs.training.build.writer import successor
from ortgrad.graphs.training.parallel.group import ALONE, Group
from ortgrad.graphs.training.run.buffers import Buffer, Buffers, HostBuffer
from ortgrad.kernels.devices import choose_gpu, make_current
from ortgrad.opset.core.numerics import Array


@dataclasses.dataclass(frozen=True)
class Placement:
    gpu: int | None
    threads: int | None

    @classmethod
    def choose(cls, device: str, threads: int | None, group: Group = ALONE) -> "Placement":
        """Picks the GPU and the number of threads.

        A process of a group also makes its GPU current, or all would take room on the first.
        """
        if group.size == 1:
            return cls(choose_gpu(device), checked_threads(threads))
        make_current(gpu := choose_gpu(device, group.machine.index(group.rank)))
        return cls(gpu, checked_threads(threads) or group.threads)

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"


class BoundRunner(Runner):
    """There is one binding for each side of the buffers, so a run binds nothing but its feeds.

    `read` and `written` give the buffers of a side. `results` are host arrays that every run fills.
    Without `written`, all outputs are returned. A graph that runs at every step is `frequent`.
    """

    def __init__(
        self,
        model: ir.Model,
        placement: Placement,
        read: Callable[[int], Buffers],
        written: Callable[[int], Buffers] | None = None,
        results: Mapping[str, Array] | None = None,
        *,
        frequent: bool = True,
    ) -> None:
        gpu, options = placement.gpu, _options(placement, frequent)
        model = optimize(model, gpu=gpu is not None, training=frequent)
        super().__init__(model, options)
        self.cpu_fallbacks = cpu_fallbacks(self.session, model)
        self._read, self._written, self._results = read, written, results or {}
        self._bindings: dict[int, onnxruntime.IOBinding] = {}
        self._bound_feeds: dict[str, Any] = {}  # ORT's binding does not promise to keep them alive.
        buffers, self.input_names = read(0), {each.name for each in self.session.get_inputs()}
        self._held = [name for name in buffers if name in self.input_names]
        self._returned = [] if written else self._output_names
        # Binding copies an input that is read on the other device, and such a copy would go stale.
        places = zip(self.session.get_inputs(), self.session.get_input_memory_infos(), strict=True)
        self._copied = [
            each.name
            for each, place in places
            if each.name in buffers
            and (place.device_vendor_id == 0) != isinstance(buffers[each.name], HostBuffer)
        ]

    def run_on(self, side: int, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """Runs on a side's buffers, and on those of the feeds that the graph takes."""
        feeds = {name: value for name, value in feeds.items() if name in self.input_names}
        with self._calling_ort():
            if side not in self._bindings:
                self._bindings[side] = self._bind_buffers(side)
            binding = self._bindings[side]
            try:
                self._bound_feeds = self._bind_feeds(binding, feeds)
                for name in self._copied:
                    _bind(binding.bind_input, name, self._read(side)[name])
                for name in self._returned:
                    binding.bind_output(name)
                self.session.run_with_iobinding(binding)
                values = binding.get_outputs() if self._returned else []
                return dict(zip(self._returned, self._arrays(self._returned, values), strict=True))
            finally:
                if self._returned:
                    binding.clear_binding_outputs()

    def _bind_feeds(
        self, binding: onnxruntime.IOBinding, feeds: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The result holds the bound memory, which may be a copy that nothing else refers to."""
        feeds = {name: self._checked(name, value) for name, value in feeds.items()}
        if self._gpu is not None:
            from ortgrad.graphs.runtime.gpu_binding import bind_feeds

            return bind_feeds(binding, self._gpu, feeds)
        held = {name: to_feed(value, as_ort_value=True) for name, value in feeds.items()}
        for name, value in held.items():
            binding.bind_ortvalue_input(name, value)
        return held

    def _bind_buffers(self, side: int) -> onnxruntime.IOBinding:
        binding, read, outputs = self.session.io_binding(), self._read(side), {*self._output_names}
        for name in self._held:
            if name not in self._copied:
                _bind(binding.bind_input, name, read[name])
            if self._written and successor(name) in outputs:
                _bind(binding.bind_output, successor(name), self._written(side)[name])
        for name, array in self._results.items():
            binding.bind_output(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        return binding


def _bind(method: Any, name: str, buffer: Buffer) -> None:
    method(name, *buffer.place, np.float32, buffer.shape, buffer.address)


def _options(placement: Placement, frequent: bool) -> onnxruntime.SessionOptions:
    options = session_options(placement.device, placement.threads)
    # A memory pattern is a second block beside the arena's first, for each new batch shape.
    options.enable_mem_pattern = False
    # Evaluation is occasional, so it returns its memory instead of keeping a second arena.
    options.enable_cpu_mem_arena = frequent
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options
