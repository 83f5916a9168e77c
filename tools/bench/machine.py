"""Describes the machine and the libraries that a benchmark ran on."""

import importlib
import platform
import re
from pathlib import Path

from ortgrad.kernels.library import instruction_set
from ortgrad.tools.bench import ceilings
from ortgrad.tools.bench.settings import PYTORCH, Settings


def describe_machine(settings: Settings) -> dict[str, str | float]:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    fields: dict[str, str | float] = {
        "cpu": named[1] if named else platform.machine(),
        "instruction set": instruction_set(),
        "threads": settings.threads,
        "device": settings.device,
    }
    for module in ("ortgrad", "onnxruntime", *["torch"] * (PYTORCH in settings.peers)):
        fields[module] = str(importlib.import_module(module).__version__)
    if settings.gpu is None:
        copied = ceilings.bytes_per_second(settings.threads, ceilings.LARGER_THAN_CACHES)
        fields["fma GFLOP/s"] = round(ceilings.flops_per_second(settings.threads) / 1e9)
        fields["copy GB/s"] = round(copied / 1e9, 1)
    return fields
