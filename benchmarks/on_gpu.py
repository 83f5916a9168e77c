"""Times the CUDA kernels beside PyTorch with cuDNN autotuning. scripts/gpu-check runs this.

    python benchmarks/on_gpu.py [NAME...] [--precision bf16] [--json FILE]

The problems are those of `ortgrad bench`, at a GPU's batch sizes. "kernels" is the time that the
GPU spends in one call's kernels, from PyTorch's profiler, which sees both sides. "call" is wall
time, through an ORT session for us. PyTorch runs in its faster layout.
"""

import argparse
import dataclasses
import json
import math
import statistics
import time
from pathlib import Path

import cupy
import numpy as np
import torch

import ortgrad
from ortgrad.graphs.files.writing import staged
from ortgrad.opset.problems.strings import parse_problem
from ortgrad.tools.bench.instance import Instance
from ortgrad.tools.bench.problems import our_run
from ortgrad.tools.bench.settings import LAYOUTS, Settings
from ortgrad.tools.bench.standard import select
from ortgrad.tools.bench.torch_arrays import TYPES, configure, to_tensor
from ortgrad.tools.bench.torch_operators import torch_call

LEAST_BATCH = 128
RUNS = 10
LARGEST_CACHE = 64 * 2**20  # Bytes. An H200's L2 is 60 MB.
# Beyond its inputs and outputs: tensors of X's size that are read twice if they exceed the cache.
SECOND_READS = {"BatchNormMixed": 1, "BatchNormMixedGrad": 2}
COLUMNS = {
    "kernels": ("kernels, us", ".1f"),
    "kernel_ratio": ("kernel ratio", ".2f"),
    "call_ratio": ("call ratio", ".2f"),
    "bandwidth_share": ("of copy", ".0%"),
}


def batch_for(instance):
    """A memory-bound problem grows until it is well beyond the cache."""
    each_image = instance.footprint() / len(instance.arguments[0])
    return max(LEAST_BATCH, 0 if instance.flops() else math.ceil(4 * LARGEST_CACHE / each_image))


def with_batch(instance, batch):
    """Repeats the images: drawing them all would take most of a minute over the problems."""
    inputs = dict(instance.inputs)
    for port in inputs.keys() & {"X", "dY"}:
        inputs[port] = np.resize(inputs[port], (batch, *inputs[port].shape[1:]))
    for port in inputs.keys() & {"x_shape", "sizes"}:
        inputs[port] = np.array([batch, *inputs[port][1:]])
    return dataclasses.replace(instance, inputs=inputs)


def least_bytes(instance):
    """What a memory-bound operator must move, or None for a convolution or a cached tensor."""
    again = SECOND_READS.get(instance.operator.name, 0)
    moved = instance.footprint() + (again and again * instance.inputs["X"].nbytes)
    return moved if not instance.flops() and moved > 2 * LARGEST_CACHE else None


def synchronize():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def clock(run):
    """Microseconds in kernels, or None if the profiler saw none, and for the whole call."""
    call = math.inf
    for _ in range(RUNS):
        synchronize()
        start = time.perf_counter()
        run()
        synchronize()
        call = min(call, 1e6 * (time.perf_counter() - start))
    with torch.profiler.profile(activities=torch.profiler.supported_activities()) as profile:
        for _ in range(RUNS):
            run()
        synchronize()
    on_gpu = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    kernels = sum(event.time_range.elapsed_us() for event in on_gpu) / RUNS
    return {"kernels": kernels or None, "call": call}


def copy_bandwidth(size, device):
    """Bytes read and written in a microsecond."""
    source = torch.randint(0, 255, (size,), dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    times = clock(lambda: target.copy_(source))
    return 2 * size / (times["kernels"] or times["call"])


def check(name, instance, ours, theirs):
    """To half the type's digits, which shows that both sides solve the same problem."""
    wanted = theirs()
    got = to_tensor(ours()[0].get(), wanted.device).float()
    got = got.movedim(-1, 1) if instance.channels_last else got
    error = (got - wanted).norm() / wanted.float().norm()
    if not error <= torch.finfo(wanted.dtype).eps ** 0.5:
        raise SystemExit(f"{name}: ortgrad and PyTorch differ by {error:.1e}")


def measure(name, given, batch, settings, torch_device, bandwidth):
    row = {}
    for channels_last, layout in enumerate(LAYOUTS):
        instance = with_batch(given.in_layout(bool(channels_last)), batch)
        ours, theirs = our_run(instance, settings), torch_call(instance, torch_device)
        check(name, instance, ours, theirs)  # Also compiles ours and autotunes theirs.
        row[layout], row[f"torch_{layout}"] = clock(ours), clock(theirs)
    moved = least_bytes(instance)
    for layout in LAYOUTS:
        kernels = row[layout]["kernels"]
        row[layout] |= {
            "kernel_ratio": ratio(row, layout, "kernels"),
            "call_ratio": ratio(row, layout, "call"),
            "bandwidth_share": moved and kernels and moved / kernels / bandwidth,
        }
    return row


def ratio(row, layout, kind):
    theirs = [row[f"torch_{each}"][kind] for each in LAYOUTS]
    return min(theirs) / row[layout][kind] if all(theirs) and row[layout][kind] else None


def geometric_mean(rows, family, layout):
    ratios = [row[layout]["kernel_ratio"] for row in rows if row["name"].startswith(f"{family}/")]
    return statistics.geometric_mean(ratios) if ratios and all(ratios) else None


def cell(value, style=".2f"):
    return f"{'-' if value is None else format(value, style):>9}"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["*"], help="as for `ortgrad bench`")
    parser.add_argument("--precision", choices=TYPES, default="bf16")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="batch 2, PyTorch on the CPU")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    rehearsal, precision = arguments.rehearse, arguments.precision
    settings = Settings(torch.get_num_threads(), seconds=0, gpu=0)
    configure(settings)
    torch_device = "cpu" if rehearsal else settings.device
    bandwidth = copy_bandwidth(2**20 if rehearsal else 2**30, torch_device)
    gpu = "a rehearsal: the times mean nothing" if rehearsal else torch.cuda.get_device_name()
    print(f"{gpu}; {precision}; copy {bandwidth / 1e6:.2f} TB/s; NCHW then NHWC")
    print(" " * 24 + "".join(f"{title:>18}" for title, _ in COLUMNS.values()))

    rows = []
    for name, text in select(arguments.names, precision).items():
        given = Instance.of(parse_problem(text))
        batch = 2 if rehearsal else batch_for(given)
        times = measure(name, given, batch, settings, torch_device, bandwidth)
        rows.append({"name": name, "problem": text, "batch": batch, **times})
        cells = (
            cell(rows[-1][layout][key], style)
            for key, (_, style) in COLUMNS.items()
            for layout in LAYOUTS
        )
        print(f"{name[:24]:24}{''.join(cells)}", flush=True)

    means = {
        family: {layout: geometric_mean(rows, family, layout) for layout in LAYOUTS}
        for family in ("fprop", "dgrad", "wgrad")
    }
    for family, by_layout in means.items():
        print(f"{family + ', geometric mean':42}" + "".join(map(cell, by_layout.values())))
    if arguments.json:
        report = {
            "version": 1,
            "gpu": gpu,
            "precision": precision,
            "versions": {each.__name__: each.__version__ for each in (ortgrad, cupy, torch)},
            "copy_bytes_per_microsecond": bandwidth,
            "geometric_means": means,
            "rows": rows,
        }
        with staged(arguments.json) as draft:
            draft.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
