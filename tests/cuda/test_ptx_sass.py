"""The simulator never sees ptx.cuh, so its machine code is compared with that of NVIDIA's own."""

import functools
import re

import pytest

from ortgrad.kernels.cuda import compiler
from simulator import cute, probes, sass

# Each kernel of wrappers.cu, and an instruction that it must contain.
KERNELS = {
    "mma_bf16": r"HMMA\.16816\.F32\.BF16 ",
    "mma_f16": r"HMMA\.16816\.F32 ",
    "mma_tf32": r"HMMA\.1688\.F32\.TF32 ",
    "load_matrices": r"LDSM\.16\.M88\.4 ",
    "load_matrices_transposed": r"LDSM\.16\.MT88\.4 ",
    "copy_async": r"LDGSTS\.E\.BYPASS\.128",
    "round_to_tf32": r"F2FP\.TF32|IADD3.* 0x1000",
    "pack_bf16": r"F2FP\.BF16.*PACK_AB",
    "pack_f16": r"F2FP\.(F16.*)?PACK_AB",
    "widen_f16": r"HADD2\.F32",
}
SIDES = ("kOurs", "kNvidia", "kSwapped")
SOURCE = probes.FOLDER / "wrappers.cu"


@functools.cache
def listings(arch):
    names = [f"{kernel}<{side}>" for kernel in KERNELS for side in SIDES]
    kernels = sass.instructions_of(f'#include "{SOURCE}"\n', names, arch, cute.include_options())
    # CuTe's cp.async also asks L2 to prefetch, which changes no result.
    return {
        name: [each.text.replace(".LTC128B", "") for each in instructions]
        for name, instructions in kernels.items()
    }


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("arch", sass.ARCHITECTURES)
def test_a_wrapper_compiles_to_nvidias_code(arch, kernel):
    ours, nvidia, swapped = (listings(arch)[f"{kernel}<{side}>"] for side in SIDES)
    assert any(re.search(KERNELS[kernel], text) for text in ours)
    assert ours == nvidia
    assert swapped != nvidia


def test_every_wrapper_is_compared():
    header = (compiler.FOLDER / "ptx.cuh").read_text()
    wrappers = re.findall(r"^(?:__device__ .*? |ORTGRAD_MMA\()(\w+)[(,]", header, re.MULTILINE)
    assert set(wrappers) == set(re.findall(r"ptx::(\w+)", SOURCE.read_text()))
