"""Many threads, many runs, many sessions and worker processes."""

import concurrent.futures
import ctypes
import gc
import multiprocessing
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ortgrad
from support.data import normal
from support.models import parse

ALLOWED_GROWTH = 2**18  # Bytes. A leak of one smallest block of 32 in each of 10,000 runs is more.


def network():
    """Its filters are constants, so their packed forms are cached and shared between threads."""
    return parse(
        """(float[N, 32, H, W] x) => (float[N, 32, ?, ?] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w)
            b = BatchNormalization(a, scale, scale, scale, scale)
            c = Relu(b)
            d = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
            e = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(d, w)
            y = Resize(e, , twice)
        }""",
        w=normal((32, 32, 3, 3)),
        scale=normal([32]) ** 2,
        twice=np.array([1, 1, 2, 2], np.float32),
    )


def feed(index):
    return {"x": normal((1 + index % 3, 32, 2 + index * 7 % 31, 2 + index * 5 % 29))}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("backward", [False, True])
def test_eight_threads_with_changing_shapes_give_the_single_threaded_bits(precision, backward):
    feeds = [feed(index) for index in range(24)]
    model = ortgrad.gradient(network()) if backward else network()
    if backward:
        forward = ortgrad.InferenceSession(network())
        feeds = [each | {"y_grad": forward.run(None, each)[0]} for each in feeds]
    alone = ortgrad.InferenceSession(model, precision=precision, threads=1)
    expected = [alone.run(None, each) for each in feeds]

    shared = ortgrad.InferenceSession(model, precision=precision, threads=3)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda each: shared.run(None, each), feeds * 4))
    for got, wanted in zip(results, expected * 4, strict=True):
        assert [array.tobytes() for array in got] == [array.tobytes() for array in wanted]


class _Mallinfo(ctypes.Structure):
    _fields_ = [(f"field{index}", ctypes.c_size_t) for index in range(10)]


def allocated_bytes():
    """What malloc has handed out, mapped blocks included. Unlike resident memory, it is exact."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    info = mallinfo()
    return info.field4 + info.field7


def growth(action, count):
    """After a tenth as many rounds to warm up. Python's own small objects count as 32 bytes."""
    totals = []
    for rounds in (count // 10, count):
        for index in range(rounds):
            action(index)
        totals.append(allocated_bytes() + 32 * sys.getallocatedblocks())
    return totals[1] - totals[0]


needs_glibc = pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc")


@needs_glibc
def test_memory_is_flat_over_ten_thousand_runs(monkeypatch):
    monkeypatch.delenv("ORTGRAD_CHECK_MEMORY")
    session = ortgrad.InferenceSession(network(), threads=1)
    feeds = [{"x": normal((1, 32, size, 2))} for size in range(2, 9)]
    assert growth(lambda index: session.run(None, feeds[index % 7]), 10_000) < ALLOWED_GROWTH
    kept = []
    assert growth(lambda index: kept.append([index]), 10_000) > ALLOWED_GROWTH


@needs_glibc
def test_memory_is_flat_over_five_hundred_sessions():
    text = "(float[1, 32, 4, 4] x) => (float[1, 32, 2, 2] y) {y = Conv(x, w)}"
    model, x = parse(text, w=normal((32, 32, 3, 3))), {"x": normal((1, 32, 4, 4))}
    grown = growth(lambda _: ortgrad.InferenceSession(model, threads=1).run(None, x), 500)
    assert grown < ALLOWED_GROWTH


def run_in_worker(index):
    return ortgrad.InferenceSession(network(), threads=2).run(None, feed(index))[0].tobytes()


def compare_with_workers(method):
    expected = list(map(run_in_worker, range(3)))  # So the parent has used ORT before it forks.
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert pool.map(run_in_worker, range(3)) == expected


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_workers_give_the_parents_bits(method):
    """In a process of its own, because forking pytest's would copy its threads' locks."""
    code = f"import test_load; test_load.compare_with_workers({method!r})"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True, timeout=300)
