"""Runs a finished graph in a stock ORT session."""

import contextlib
import numbers
import re
import signal
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from ortgrad.graphs.files.models import fits_one_file, to_proto, write_model
from ortgrad.graphs.quantization.exact import SESSION_SETTINGS, with_exact_kernels
from ortgrad.graphs.runtime.arrays import from_ort_value, is_cupy, to_feed
from ortgrad.graphs.runtime.dlpack import imported
from ortgrad.graphs.runtime.footprint import check_fits
from ortgrad.graphs.runtime.miscompiles import faulty_optimizers
from ortgrad.graphs.runtime.plain_run import PlainRun
from ortgrad.graphs.runtime.weights import lent_weights
from ortgrad.kernels.devices import is_registered, register, registered_gpu
from ortgrad.kernels.library import require_supported_onnxruntime
from ortgrad.opset.core.errors import InputError, OrtGradError, require
from ortgrad.opset.core.machine import default_threads
from ortgrad.opset.core.numerics import is_foreign
from ortgrad.opset.core.signals import signals_deferred

# ORT's names for the types that NumPy lacks, such as bf16. Its plain `run` cannot return them.
_FOREIGN = {
    f"tensor({dtype.name.lower()})"
    for dtype in ir.DataType
    if dtype != ir.DataType.UNDEFINED and is_foreign(dtype.numpy())
}
# ORT logs only fatal errors. The others reach the caller as exceptions, and need not be printed
# too.
_LOG_FATAL_ONLY = 4
_MOST_THREADS = 4096
# While this is set, new sessions write ORT's profile to files with this prefix.
PROFILE_PREFIX: ContextVar[str | None] = ContextVar("PROFILE_PREFIX", default=None)


def checked_threads(threads: int | None) -> int | None:
    if threads is None:
        return None
    valid = isinstance(threads, numbers.Integral) and 1 <= threads <= _MOST_THREADS
    require(valid, f"threads must be an integer from 1 to {_MOST_THREADS}, not {threads!r}")
    return int(threads)


def session_options(device: str | None, threads: int | None = None) -> onnxruntime.SessionOptions:
    """Returns ORT's options for a session on our kernels.

    Without a device the session is stock ORT's, and our library is not loaded.
    """
    require_supported_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_FATAL_ONLY
    # Given 0, ORT would count the whole host's cores, and pin a thread to each.
    options.intra_op_num_threads = checked_threads(threads) or default_threads()
    if prefix := PROFILE_PREFIX.get():
        options.enable_profiling, options.profile_file_prefix = True, prefix
    if device is not None:
        # This order runs the nodes as the graph lists them. ORT's default order may keep every
        # activation alive.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        register(options, device=device)
        on_gpu = registered_gpu(options) is not None
        # On the CPU, a memory pattern saves no time, and is a second block beside the arena's.
        options.enable_mem_pattern = on_gpu
        options.add_session_config_entry("session.record_ep_graph_assignment_info", f"{on_gpu:d}")
        for key, setting in SESSION_SETTINGS.items():
            options.add_session_config_entry(key, setting)
    return options


class Runner:
    """Wraps an ORT session, adding bf16 and CuPy arrays and errors of one line."""

    def __init__(
        self,
        model: ir.Model,
        options: onnxruntime.SessionOptions,
        provider: str | None = None,
        *,
        use_up: bool = False,
    ) -> None:
        """With `use_up`, neither the model's weights nor the options can be used again."""
        self._gpu = registered_gpu(options)
        if self._gpu is None:
            check_fits(model.graph)
        if is_registered(options):
            model = with_exact_kernels(model)
        # A list of providers would replace the one that the options hold.
        providers = [provider or "CPUExecutionProvider"] if self._gpu is None else None
        faulty = faulty_optimizers(model)
        lends = use_up and fits_one_file(model)
        handed_over = lent_weights(model, options) if lends else _serialized(model)
        with self._calling_ort(), handed_over as source:
            self.session = onnxruntime.InferenceSession(
                source,
                options,
                providers=providers,
                enable_fallback=False,
                disabled_optimizers=faulty,
            )
        started = provider is None or provider in self.session.get_providers()
        require(started, f"ORT could not start {provider}")
        self._input_types = {
            value.name: value.dtype.numpy()
            for value in model.graph.inputs
            if isinstance(value.type, ir.TensorType)
            and value.dtype not in (None, ir.DataType.STRING)
        }
        inputs = self.session.get_inputs()
        self._required = [each.name for each in inputs if not each.type.startswith("optional")]
        self._output_types = {output.name: output.type for output in self.session.get_outputs()}
        self._output_names = [output.name for output in self.session.get_outputs()]
        self._plain = PlainRun(self.session) if self._gpu is None else None

    def run(
        self,
        output_names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        run_options: onnxruntime.RunOptions | None = None,
    ) -> list[Any]:
        if output_names is None and self._plain is not None and self._plain.takes(feeds):
            with _ort_errors():
                return self._plain.run(feeds, run_options)
        require(not isinstance(output_names, str), "output_names must be a list of names, or None")
        require(isinstance(feeds, Mapping), "the feeds must map input names to arrays")
        names = list(output_names or self._output_names)
        foreign = any(self._output_types.get(name) in _FOREIGN for name in names)
        for name in names if foreign else ():
            tensor = self._output_types.get(name, "tensor").startswith("tensor")
            require(
                tensor,
                f"ORT cannot return {name!r}, which is no tensor, beside a bf16 or float8 output",
            )
        with self._calling_ort():
            feeds = {name: self._checked(name, value) for name, value in feeds.items()}
            if self._gpu is not None and any(map(is_cupy, feeds.values())):
                from ortgrad.graphs.runtime.gpu_binding import run_on_arrays

                return run_on_arrays(self.session, self._gpu, names, feeds, run_options)
            prepared = {name: to_feed(value, as_ort_value=foreign) for name, value in feeds.items()}
            if not foreign:
                return list(self.session.run(names, prepared, run_options))
            return self._arrays(names, self._run_bound(names, prepared, run_options))

    def run_all(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self._output_names, self.run(None, feeds), strict=True))

    def _run_bound(
        self,
        names: Sequence[str],
        feeds: Mapping[str, onnxruntime.OrtValue],
        run_options: onnxruntime.RunOptions | None,
    ) -> list[onnxruntime.OrtValue]:
        """Runs on OrtValues, and reads the results by index.

        ORT's `run_with_ort_values` iterates over them, which ends in a C++ exception of 0.09 ms.
        """
        if missing := [name for name in self._required if name not in feeds]:
            raise InputError(f"the feeds lack the inputs {missing}")
        binding, places = self.session.io_binding(), dict[str, int]()
        for name, value in feeds.items():
            binding.bind_ortvalue_input(name, value)
        for name in dict.fromkeys(names):
            places[name] = len(places)
            binding.bind_output(name)
        self.session.run_with_iobinding(binding, run_options)
        results = binding.get_outputs_as_ortvaluevector()
        return [onnxruntime.OrtValue(results[places[name]]) for name in names]

    def _arrays(self, names: Sequence[str], values: Sequence[onnxruntime.OrtValue]) -> list[Any]:
        outputs = zip(names, values, strict=True)
        return [from_ort_value(each, borrowed=name in self._input_types) for name, each in outputs]

    @contextlib.contextmanager
    def _calling_ort(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._gpu is not None:
                # In one of the provider's hooks, Ctrl-C would be lost or become an ORT error.
                stack.enter_context(signals_deferred([signal.SIGINT]))
            stack.enter_context(_ort_errors())
            yield

    def _checked(self, name: str, value: Any) -> Any:
        value = imported(f"input {name!r}", value)
        on_gpu = is_cupy(value)
        usable = not on_gpu or self._gpu is not None
        require(usable, f"input {name!r} is on a GPU, but the session runs on the CPU")
        dtype = self._input_types.get(name)
        if dtype is not None and isinstance(value, list):
            return np.array(value, dtype)
        typed = on_gpu or isinstance(value, np.ndarray | np.generic)
        # The names are compared last, because getting a dtype's name takes microseconds.
        if dtype is not None and typed and value.dtype != dtype and value.dtype.name != dtype.name:
            raise InputError(f"input {name!r} must be {dtype.name}, not {value.dtype.name}")
        return value


@contextlib.contextmanager
def _serialized(model: ir.Model) -> Iterator[bytes | str]:
    """Yields the model as ORT takes it: bytes, or a temporary file if it is too large for that."""
    if fits_one_file(model):
        yield to_proto(model).SerializeToString()
        return
    with tempfile.TemporaryDirectory(prefix="ortgrad-") as folder:
        path = Path(folder, "model.onnx")
        write_model(model, path)
        yield str(path)


@contextlib.contextmanager
def _ort_errors() -> Iterator[None]:
    """Turns any error from ORT into an InputError. ORT's classes share no base but Exception."""
    try:
        yield
    except OrtGradError:
        raise
    except Exception as error:
        raise InputError(_tidy(str(error))) from error


def _tidy(message: str) -> str:
    """Strips ORT's prefix from a message, and keeps only our kernel's part if there is one."""
    message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |^Error in execution: ", "", message)
    ours = re.search(r"\b\w+ node '.*': .*", message)
    return " ".join((ours[0] if ours else message).split())
