"""The counters and the static figures, on patterns whose cost is known."""

import numpy as np
import pytest

from simulator import Fault, sass
from simulator.probes import Output, Probe
from simulator.resources import Resources

ONES = np.ones(4096, np.float32)


@pytest.mark.parametrize(
    ("floats", "first", "stride", "lanes", "sectors", "ideal"),
    [
        (1, 0, 1, 32, 4, 4),
        (1, 1, 1, 32, 5, 4),
        (1, 0, 2, 32, 8, 4),
        (1, 0, 8, 32, 32, 4),
        (1, 0, 0, 32, 1, 1),
        (1, 0, 8, 9, 9, 2),
        (4, 0, 1, 32, 16, 16),
        (4, 1, 1, 32, 17, 16),
        (4, 0, 2, 32, 32, 16),
    ],
)
def test_sectors(floats, first, stride, lanes, sectors, ideal):
    arguments = (ONES, Output(32 * floats), *np.array([first, stride, lanes], np.int32))
    counters = Probe("traffic.cu", f"read_global<{floats}>", arguments).count()
    stored = 4 * floats
    assert counters.global_requests == 2
    assert (counters.global_sectors, counters.ideal_sectors) == (sectors + stored, ideal + stored)
    assert counters.bytes_read == 4 * floats * (lanes if stride else 1)
    assert counters.bytes_written == 32 * stored
    assert counters.shared_wavefronts == 0


@pytest.mark.parametrize(
    ("floats", "stride", "ways"),
    [
        *((1, stride, ways) for stride, ways in [(0, 1), (1, 1), (2, 2), (32, 32), (33, 1)]),
        *((2, stride, ways) for stride, ways in [(1, 1), (2, 2), (16, 16), (17, 1)]),
        *((4, stride, ways) for stride, ways in [(1, 1), (2, 2), (8, 8), (9, 1)]),
    ],
)
def test_bank_conflicts(floats, stride, ways):
    arguments = (ONES, Output(32 * floats), np.int32(stride))
    shared_bytes = 33 * 128 * floats
    probe = Probe("traffic.cu", f"read_shared<{floats}>", arguments, shared_bytes=shared_bytes)
    counters = probe.count()
    assert counters.ideal_wavefronts == floats * (33 + 1)
    assert counters.shared_wavefronts == floats * (33 + ways)


@pytest.mark.parametrize(("swizzled", "ways"), [(False, 8), (True, 1)])
def test_async_copies_and_matrix_loads_are_counted(swizzled, ways):
    probe = Probe("traffic.cu", "stage_matrices", (ONES, np.bool_(swizzled)), (3,), (64,), 8192)
    counters, warps = probe.count(), 6
    assert counters.ideal_wavefronts == warps * (4 + 4)
    assert counters.shared_wavefronts == ways * counters.ideal_wavefronts
    assert counters.global_requests == warps
    assert (counters.global_sectors, counters.bytes_read) == (16 * warps, 256 * warps)


@pytest.mark.parametrize("arch", sass.ARCHITECTURES)
def test_registers_spills_and_loops_are_read_from_the_machine_code(arch):
    def compiled(live):
        probe = Probe("traffic.cu", f"hoard<{live}>", (Output(1), np.int32(1)), block=(1024,))
        return sass.compile_launch(probe.launch, arch)

    roomy, cramped = compiled(40), compiled(80)  # 1024 threads leave each 64 registers.
    assert 40 < roomy.registers <= 64 and roomy.spill_bytes == roomy.stack_bytes == 0
    assert cramped.spill_bytes > 0 and cramped.stack_bytes > 0
    (loop,) = roomy.loops()
    assert sum(instruction.opcode == "FFMA.FTZ" for instruction in loop) == 40
    assert len(loop) < 50


def test_a_block_must_fit_the_register_file():
    Resources(128, 0, 1024).check_block("kernel", (512,))
    with pytest.raises(Fault, match="512 threads of 129 registers"):
        Resources(129, 0, 1024).check_block("kernel", (512,))
