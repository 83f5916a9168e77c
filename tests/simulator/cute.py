"""NVIDIA's CuTe headers, as an oracle that shares no line with ptx.cuh or its twin."""

import functools
import importlib.util
import json
import subprocess
from pathlib import Path

import numpy as np

from simulator import cache, host_compiler, probes


@functools.cache
def include_options() -> tuple[str, ...]:
    """CuTe needs the CUDA headers, and libcu++, of which CuPy carries a copy."""
    folders = {
        "cutlass_library": "source/include",
        "nvidia": "cu13/include",
        "cupy": "_core/include/cupy/_cccl/libcudacxx",
    }
    options = []
    for package, folder in folders.items():
        spec = importlib.util.find_spec(package)
        assert spec, (
            f"{package} is missing; CuTe is `pip install --no-deps nvidia-cutlass==4.2.0.0`"
        )
        options += [f"-I{root}/{folder}" for root in spec.submodule_search_locations]
    return tuple(options)


def layouts() -> dict[str, np.ndarray]:
    """For each fragment, the index in its matrix of every lane's every element."""
    return {name: indices.reshape(32, -1) for name, indices in tables("cute_layouts.cc").items()}


@functools.cache
def tables(file: str) -> dict[str, np.ndarray]:
    """The lists that a program among the probes prints, by their names."""
    source = f'#include "{file}"\n'
    command, _ = host_compiler.gcc()
    options = ("-std=c++17", "-w", f"-I{probes.FOLDER}", *include_options())

    def build(path: Path) -> None:
        arguments = [*command, *options, "-xc++", "-", "-o", str(path)]
        subprocess.run(arguments, input=source, text=True, check=True)

    program = cache.built("layouts", source, [probes.FOLDER], options, build)
    lists = (json.loads(line) for line in subprocess.check_output([program]).splitlines())
    return {name: np.array(numbers, np.uint64) for name, *numbers in lists}
