"""Every convolution kernel that a plan can launch: its results and its machine code."""

import dataclasses
import functools
import itertools
import re

import numpy as np
import pytest
from convolutions import SMALL_CARDS, SMALL_GPUS, directions, tile_of
from hypothesis import given
from hypothesis import strategies as st
from variants import compile_without_spills, count_opcodes, family, hollow

import simulator
from ortgrad.kernels.cuda.batch_norm.channel_sums import GRADIENT_SUMS, MOMENTS
from ortgrad.kernels.cuda.conv.gemm.norm_sums import summed_source
from ortgrad.kernels.cuda.conv.gemm.tiling import tiles_for
from support import strategies
from support.data import BF16, F16, F32, TYPES

NARROW = ("bf16", "f16")
NARROW_TILE, SHALLOW_TILE, WIDE_TILE = "128, 64, 128, 3", "128, 64, 128, 2", "128, 128, 128, 3"
GEMM_TILES = [
    *(
        f"{name}, TensorCores, Block<{tile}>"
        for name in (*NARROW, "float")
        for tile in (NARROW_TILE, SHALLOW_TILE, WIDE_TILE)
    ),
    *(
        f"{name}, Warpgroups, Block<{tile}>"
        for name in NARROW
        for tile in (NARROW_TILE, WIDE_TILE, "128, 256, 256, 4")
    ),
    *(f"{name}, FloatCores, Block<{SHALLOW_TILE}>" for name in ("float", "bf16")),
]
GEMMS = [
    *(f"gemm_{name}<{tile}>" for name in ("correlate", "weight_gradient") for tile in GEMM_TILES),
    *(
        f"gemm_correlate<{tile}, true>"
        for tile in GEMM_TILES
        if "<128, 64" in tile and not tile.startswith("float")
    ),
    *(
        f"gemm_correlate<{name}, HaloWarpgroups, Block<256, {width}, 256, 5>>"
        for name in NARROW
        for width in (64, 128)
    ),
    *(f"gemm_weight_gradient<{name}, HaloWarpgroups, Block<576, 64, 384, 5>>" for name in NARROW),
]
WGMMAS = [variant for variant in GEMMS if "Warpgroups" in variant]
VARIANTS = [
    *GEMMS,
    *(
        f"{path}_{name}<{dtype}>"
        for path in ("depthwise", "direct")
        for name in ("correlate", "weight_gradient")
        for dtype in (*NARROW, "float")
    ),
    *(f"pack_tensor<float, {name}>" for name in NARROW),
    *(f"pack_tensor<{bits}, {bits}>" for bits in ("unsigned short", "unsigned")),
    *(f"merge_cells<float, {name}>" for name in NARROW),
    "merge_cells<unsigned short, unsigned short>",
    "sum_slices",
]
GPUS = [*simulator.GPUS.values(), *SMALL_GPUS.values()]

# Ragged in pixels, taps and channels, with more than one tile of each where the path has tiles.
SHAPES = {
    "narrow tile": ((2, 19, 11, 13), (42, 19, 3, 3), {"pads": [1, 0, 2, 1], "strides": [1, 2]}),
    "wide tile": ((1, 240, 9, 30), (240, 120, 1, 2), {"group": 2, "dilations": [1, 2]}),
    "widest tile": ((1, 136, 5, 26), (140, 136, 2, 3), {"pads": [1, 1, 0, 2]}),
    "long sum": ((1, 24, 21, 31), (136, 24, 2, 3), {"pads": [0, 1, 1, 1]}),
    "halo": ((3, 40, 11, 13), (56, 40, 3, 3), {"pads": [1] * 4}),
    "wide halo": ((2, 120, 15, 17), (104, 120, 3, 3), {"pads": [1] * 4}),
    "stem": ((2, 3, 17, 22), (24, 3, 7, 7), {"pads": [3] * 4, "strides": [2, 2]}),
    "volume": ((2, 8, 4, 5, 6), (72, 8, 2, 3, 2), {"pads": [1] * 6, "strides": [2, 1, 3]}),
    "depthwise": ((2, 40, 9, 20), (40, 1, 3, 4), {"group": 40, "pads": [1, 2, 0, 1]}),
    "thin groups": ((2, 22, 90), (33, 2, 3), {"group": 11, "strides": [2], "mode": "convolution"}),
    "few channels": ((3, 6, 17, 16), (10, 3, 2, 3), {"group": 2, "pads": [1] * 4}),
}
ARITHMETIC = {
    "bf16": (BF16, "fast", "mma"),
    "f16": (F16, "fast", "mma"),
    "bf16 wgmma": (BF16, "fast", "wgmma"),
    "f16 wgmma": (F16, "fast", "wgmma"),
    "f32": (F32, "fast", "wgmma"),
    "tf32": (F32, "tf32", "wgmma"),
}
WIDEST = ("widest tile", "long sum", "halo", "wide halo")
THIN = ("depthwise", "thin groups", "few channels")
ON_CARDS = {
    "bf16 T4": (BF16, "fast", "T4"),
    "f16 T4": (F16, "fast", "T4"),
    "tf32 T4": (F32, "tf32", "T4"),
    "bf16 RTX": (BF16, "fast", "RTX3090"),
    "f16 RTX": (F16, "fast", "RTX3090"),
    "tf32 RTX": (F32, "tf32", "RTX3090"),
}
EXAMPLES = [
    *(
        (shape, arithmetic)
        for shape in SHAPES
        for arithmetic in ARITHMETIC
        if (shape not in THIN if "wgmma" in arithmetic else shape not in WIDEST)
    ),
    *itertools.product(("narrow tile", "long sum", "stem"), ON_CARDS),
]
ARITHMETIC |= ON_CARDS


def is_sampled(shape, arithmetic):
    """Whether the ordinary tests run an example. Each further kernel costs seconds to compile."""
    if shape == "stem" or "halo" in shape:
        return arithmetic == "bf16 wgmma"
    return arithmetic not in ON_CARDS or arithmetic == "bf16 T4"


def case(*values, sampled):
    return pytest.param(*values, marks=() if sampled else pytest.mark.slow)


def examples(shape, arithmetic):
    """NCHW with master weights, then NHWC."""
    x_shape, w_shape, attributes = SHAPES[shape]
    dtype, math, _ = ARITHMETIC[arithmetic]
    for layout in ({"w_dtype": F32}, {"channels_last": 1}):
        yield from directions(x_shape, w_shape, dtype, math=math, split_k=2, **layout, **attributes)


def gpu_for(arithmetic):
    return (SMALL_GPUS | SMALL_CARDS)[ARITHMETIC[arithmetic][-1]]


@functools.cache
def example_launches():
    return {
        expression: launch
        for shape, arithmetic in EXAMPLES
        for problem in examples(shape, arithmetic)
        for expression, launch in problem.launches(gpu_for(arithmetic)).items()
    }


def test_the_examples_reach_every_variant():
    assert set(example_launches()) == set(VARIANTS)


@pytest.mark.parametrize(
    ("shape", "arithmetic"), [case(*each, sampled=is_sampled(*each)) for each in EXAMPLES]
)
@pytest.mark.sampled(1 / 2)
def test_the_examples_are_exact(shape, arithmetic):
    for problem in examples(shape, arithmetic):
        problem.check(exact=True, hardware=gpu_for(arithmetic))


@given(strategies.convolutions(), st.sampled_from([1, 100]), st.sampled_from([1, 8]), st.data())
def test_no_plan_needs_another_variant(problem, more_images, more_filters, data):
    (images, *x_shape), (filters, *w_shape), attributes = problem
    math = data.draw(st.sampled_from(["fast", "strict", "tf32"]))
    attributes = attributes | {"math": math, "channels_last": data.draw(st.integers(0, 1))}
    if problem[2]["channels_last"]:
        x_shape, w_shape = ([shape[-1], *shape[:-1]] for shape in (x_shape, w_shape))
    shapes = (images * more_images, *x_shape), (filters * more_filters, *w_shape)
    w_dtype = data.draw(st.sampled_from([None, F32]))
    for dtype in TYPES:
        for direction in directions(*shapes, dtype, make=hollow, w_dtype=w_dtype, **attributes):
            assert set(direction.launches(data.draw(st.sampled_from(GPUS)))) <= set(VARIANTS)


def main_loop(cubin, opcode):
    """The innermost loop that has the instruction."""
    return min((loop for loop in cubin.loops() if count_opcodes(loop, opcode)), key=len)


def runs_on(variant, arch):
    (gpu,) = (each for each in simulator.GPUS.values() if arch == f"sm_{each.capability}")
    gpu = dataclasses.replace(gpu, wgmma=False)
    tiles = (
        tile for dtype in TYPES for tf32 in (0, 1) for tile in tiles_for(gpu, np.dtype(dtype), tf32)
    )
    return variant not in GEMMS or any(f"<{tile}" in variant for tile in tiles)


def is_plain(variant):
    """fp16 has the machine code of bf16, and ragged taps change only the copies."""
    return variant not in GEMMS or not re.search("<f16|true", variant)


def on_each_architecture(variants):
    return pytest.mark.parametrize(
        ("variant", "arch"),
        [
            case(variant, arch, sampled=is_plain(variant))
            for variant in variants
            for arch in simulator.sass.ARCHITECTURES
            if runs_on(variant, arch)
        ],
    )


@on_each_architecture(VARIANTS)
@pytest.mark.sampled(1 / 3)
def test_it_compiles_without_spills_to_the_right_instructions(variant, arch):
    cubin = compile_without_spills(example_launches()[variant], arch)
    products = {each.opcode for each in cubin.instructions if each.opcode.startswith("HMMA")}
    if "TensorCores" in variant:
        (dtype,) = (name for name in (*NARROW, "float") if f"<{name}," in variant)
        expected = {"bf16": "16816.F32.BF16", "f16": "16816.F32", "float": "1688.F32.TF32"}
        if arch == "sm_75":
            expected["f16"] = "1688.F32"
        assert products == {f"HMMA.{expected[dtype]}"}
    else:
        assert not products
    if variant in GEMMS and arch == "sm_75":
        assert count_opcodes(main_loop(cubin, "HMMA|FFMA"), r"LDG\..*128") == 6
    elif variant in GEMMS:
        loop = main_loop(cubin, "HMMA|FFMA")
        assert count_opcodes(loop, r"LDGSTS\..*128") >= 6
        assert count_opcodes(loop, "BAR") == count_opcodes(loop, "BRA") == 1
        assert not count_opcodes(loop, r"LDG\.|STS|MUFU")  # A plain division needs MUFU.
    if family(variant).startswith("depthwise"):
        loop = main_loop(cubin, "FFMA")
        assert count_opcodes(loop, r"LDG\..*128") == count_opcodes(loop, "LDG") >= 5
    if family(variant) in ("gemm_correlate", "depthwise_correlate", "pack_tensor", "merge_cells"):
        assert count_opcodes(cubin.instructions, r"STG\..*128")


@pytest.mark.parametrize(
    ("variant", "arch"),
    [
        case(
            variant,
            arch,
            sampled=arch == "sm_86" and is_plain(variant) and "correlate<bf16" in variant,
        )
        for variant in GEMMS
        for arch in ("sm_80", "sm_86", "sm_89", "sm_120")
        if runs_on(variant, arch)
    ],
)
def test_two_blocks_fit_the_registers_of_an_ordinary_card(variant, arch):
    launch = example_launches()[variant]
    registers = compile_without_spills(launch, arch).registers
    assert 2 * launch.block[0] * (registers + -registers % 8) <= 2**16


@on_each_architecture([variant for variant in GEMMS if "TensorCores" in variant])
def test_the_main_loop_keeps_the_tensor_cores_fed(variant, arch, request):
    """A warp issues one instruction a clock, and an m16n8k16 takes an H100's tensor core four.

    Every instruction of the innermost loop counts, the HMMAs included. An m16n8k8 of TF32 takes
    as long.
    """
    if arch == "sm_120" and re.search(r"128, 2>, true>|gradient<float.*64, 128, 2>", variant):
        request.applymarker(pytest.mark.xfail(reason="this two-stage tile takes 370", strict=True))
    assert_mma_is_fed(example_launches()[variant], arch)


def assert_mma_is_fed(launch, arch):
    loop = main_loop(simulator.sass.compile_launch(launch, arch), "HMMA")
    assert len(loop) * 256 / (4 * count_opcodes(loop, "HMMA")) <= 360


@pytest.mark.parametrize("variant", [case(each, sampled="<bf16" in each) for each in WGMMAS])
@pytest.mark.sampled(1 / 2)
def test_wgmma_runs_in_whole_batches_beside_the_copies(variant):
    """Where ptxas serialises wgmma, it says so, and waits for each one by itself."""
    assert_wgmma_is_fed(example_launches()[variant])


def assert_wgmma_is_fed(launch):
    variant = launch.kernel.expression
    cubin = compile_without_spills(launch, "sm_90")
    assert not re.search("serializ|C75|warning", cubin.log)
    cores, height, width = tile_of(variant)
    loop = main_loop(cubin, "HGMMA")
    products = [each for each in loop if each.opcode.startswith("HGMMA")]
    suffix = ".BF16" if "bf16" in variant else ""
    assert {each.opcode for each in products} == {f"HGMMA.64x{width}x16.F32{suffix}"}
    assert all((".tnspB" in each.text) == ("weight" in variant) for each in products)

    if cores == "HaloWarpgroups":
        bands = height // (launch.block[0] // 2)
        batches = len(products) // bands
        batch = ["WARPGROUP.DEPBAR", "LDSM", "WARPGROUP.ARRIVE", "HGMMA"]
        expected = [*batch * batches, "LDGSTS", "LDGDEPBAR", "DEPBAR", "FENCE.VIEW.ASYNC", "BAR"]
        # Each product has its own registers of A, and a wait leaves the other batches running.
        assert len({each.text.split(", ")[1] for each in products}) == len(products)
        waits = {each.text for each in loop if each.opcode.startswith("WARPGROUP.DEPBAR")}
        assert waits == {f"WARPGROUP.DEPBAR.LE gsb0, {batches - 1:#x}"}
    else:
        batches = 1
        expected = ["DEPBAR", "FENCE.VIEW.ASYNC", "WARPGROUP.DEPBAR", "BAR"]
        expected += ["WARPGROUP.ARRIVE", "HGMMA", "LDGSTS", "LDGDEPBAR"]
        assert all((".tnspA" in each.text) == ("weight" in variant) for each in products)
    ends = [False] * (len(products) // batches - 1) + [True]
    assert ["gsb0" in each.text for each in products] == ends * batches

    order = r"DEPBAR|FENCE\.VIEW\.ASYNC|WARPGROUP\.\w+|BAR|HGMMA|LDSM|LDGSTS|LDGDEPBAR|BRA"
    found = (match[0] for each in loop if (match := re.match(order, each.opcode)))
    assert [name for name, _ in itertools.groupby(found)] == [*expected, "BRA"]
    assert not count_opcodes(loop, r"LDG\.|STS|MUFU|HMMA")

    # An m64nNk16 takes N/2 clocks, during which each scheduler serves a warp of every warpgroup.
    assert len(loop) * 256 / (len(products) * width / 2) <= {64: 300, 128: 150, 256: 120}[width]


@on_each_architecture([variant for variant in GEMMS if "<float, FloatCores" in variant])
def test_the_float32_main_loop_is_mostly_multiplies(variant, arch):
    loop = main_loop(simulator.sass.compile_launch(example_launches()[variant], arch), "FFMA")
    assert count_opcodes(loop, "FFMA") >= 0.8 * len(loop)


@pytest.mark.parametrize("sums", [MOMENTS, GRADIENT_SUMS])
@pytest.mark.parametrize(
    ("variant", "arch"),
    [
        case(variant, arch, sampled="<bf16, HaloWarpgroups, Block<256, 64" in variant)
        for variant in GEMMS
        for arch in simulator.sass.ARCHITECTURES
        if "correlate" in variant
        and (arch == "sm_90" if variant in WGMMAS else runs_on(variant, arch))
    ],
)
def test_the_sums_for_a_norm_spill_nothing_and_keep_the_budget(variant, arch, sums):
    launch = example_launches()[variant]
    generated = summed_source(sums, launch.arguments[0].dtype)
    launch = dataclasses.replace(
        launch, kernel=dataclasses.replace(launch.kernel, generated=generated)
    )
    compile_without_spills(launch, arch)
    if variant in WGMMAS:
        assert_wgmma_is_fed(launch)
    elif "TensorCores" in variant and arch not in simulator.sass.OTHER_ARCHITECTURES:
        assert_mma_is_fed(launch, arch)
