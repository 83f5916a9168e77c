"""Planted faults: the checker must find each, name its line, and pass the kernel without it."""

import dataclasses

import numpy as np
import pytest

from simulator import Fault, probes, sass
from simulator.probes import Output, Probe

CASES = {
    "read_past_the_end": "out of bounds: global read of 4 bytes at 2048 of 2048 in argument 0",
    "read_before_the_start": "out of bounds: global read of 4 bytes at -4 of",
    "write_past_the_end": "out of bounds: global write .* argument 1 .block 1,0,0, thread 63.",
    "null_pointer": "out of bounds: .* null pointer",
    "write_to_an_input": "read-only: global write",
    "misaligned_pack_load": "misaligned: global read of 16 bytes",
    "misaligned_pack_store": "misaligned: shared write of 16 bytes",
    "unwritten_global": "uninitialised: global read",
    "shared_past_the_end": "out of bounds: shared write of 4 bytes at 1024 of 1024",
    "shared_before_the_start": "out of bounds: shared write of 4 bytes at -4",
    "left_by_the_last_block": "uninitialised: shared read .*block 1",
    "half_written_word": "uninitialised: shared read of 4 bytes at 144",
    "read_after_write": "race with a write by another thread: shared read",
    "write_after_read": "race with a read by another thread: shared write",
    "write_after_write": "race with a write by another thread: shared write",
    "narrow_write_after_wide_read": "race with a read by another thread: shared write of 1 ",
    "shuffle_for_syncwarp": "race with a write by another thread: shared read",
    "syncwarp_for_syncthreads": "race with a write by another thread: shared read .*thread 32",
    "global_race_in_a_block": "race with a write by another thread: global read",
    "blocks_write_one_element": "race with a write by another block: global write",
    "block_reads_another": "race with a write by another block: global read",
    "one_wait_too_few": "a cp.async to it is in flight: shared read",
    "copy_never_committed": "a cp.async to it is in flight: shared read",
    "barrier_before_the_wait": "race with a write by another thread: shared read",
    "copy_over_a_stage_in_use": "race with a read by another thread: shared write of 16",
    "copy_past_the_end": "out of bounds: global read of 16 bytes",
    "misaligned_zero_fill": "misaligned: the source of a cp.async",
    "exit_with_a_copy_in_flight": "a cp.async is in flight when its thread exits",
    "misaligned_matrix_row": "misaligned: shared read of 16 bytes",
    "matrix_without_syncwarp": "race with a write by another thread: shared read of 16",
    "a_warp_skips_the_barrier": "divergence: exit here, but __syncthreads elsewhere",
    "two_barriers": "divergence: __syncthreads here, but __syncthreads elsewhere",
    "a_lane_skips_the_shuffle": "divergence: exit here, but a shuffle elsewhere",
    "two_mmas": "divergence: mma here, but mma elsewhere",
    "partial_mask": "the mask 0xffff is not the whole warp",
    "past_a_local_array": "out of bounds: an index into an array",
    "division_by_zero": "integer division by zero",
    "shift_by_32": "a shift by the width of its type",
}


def planted(case, faulty):
    expression = f"planted<{', '.join(f'&Case::{name}' for name in CASES)}>"
    which = np.int32(list(CASES).index(case))
    arguments = (np.ones(512, np.float32), Output(128), which, np.bool_(faulty))
    return Probe("planted.cu", expression, arguments, (2,), (64,), 1024)


def fill(count=32, **dimensions):
    return Probe("planted.cu", "fill", (Output(32), np.int32(count)), **dimensions)


def vote(threads):
    return Probe("planted.cu", "vote", (Output(threads, np.uint32),), block=(threads,))


@pytest.mark.parametrize("case", CASES)
def test_a_planted_fault_is_found_on_its_line(case):
    lines = (probes.FOLDER / "planted.cu").read_text().splitlines()
    (line,) = (number for number, text in enumerate(lines, 1) if text.endswith(f"// {case}"))
    with pytest.raises(Fault, match=rf"^{CASES[case]}.* at planted\.cu:{line}\b"):
        planted(case, faulty=True).run()
    planted(case, faulty=False).run()


def test_an_output_that_is_not_all_written_is_a_fault():
    with pytest.raises(Fault, match="byte 124 of argument 0 was never written"):
        fill(31).run()
    fill(32).run()


@pytest.mark.parametrize(
    ("name", "allowed", "refused"),
    [
        ("grid", (1,), (0,)),
        ("grid", (1,), (2**31,)),
        ("grid", (1, 65535), (1, 65536)),
        ("grid", (1, 1, 65535), (1, 1, 65536)),
        ("block", (1024,), (1025,)),
        ("block", (32, 32), (32, 33)),
        ("block", (1, 1, 64), (1, 1, 65)),
        ("shared_bytes", 227 * 1024, 227 * 1024 + 1),
    ],
)
def test_launch_limits(name, allowed, refused):
    idle = Probe("planted.cu", "fill", (Output(0), np.int32(0)), block=(1,))
    dataclasses.replace(idle, **{name: allowed}).run()
    with pytest.raises(Fault, match="launch limit"):
        dataclasses.replace(idle, **{name: refused}).run()


def test_a_collective_needs_a_whole_warp():
    assert (vote(64).run()[0] == 0xFFFFFFFF).all()
    with pytest.raises(Fault, match="a vote in a warp of fewer than 32 threads"):
        vote(48).run()


@pytest.mark.parametrize("arch", sass.ARCHITECTURES)
def test_launch_bounds_are_read_from_the_cubin(arch):
    sass.compile_launch(vote(64).launch, arch)
    with pytest.raises(Fault, match="96 threads, but bounds of 64"):
        sass.compile_launch(vote(96).launch, arch)
