"""On the simulator's two GPUs, each process takes its own, and gradients pass the host pinned."""

import numpy as np
import onnx
import pytest

from ortgrad import SGD, Trainer
from simulator import driver
from support.jobs import same_everywhere
from support.models import parse
from support.optimized import assert_close
from support.train_command import pictures, train
from support.training import batch, classifier, normal, saved

pytestmark = pytest.mark.simulated

ROUNDING = 2**-16  # As for the trainer on the CPU. `math="strict"` keeps TF32 out.


def test_steps_follow_those_on_the_cpu(comm, tmp_path):
    driver.events.clear()
    options = {"optimizer": SGD(0.1), "math": "strict", "clip_norm": 0.5, "comm": comm}
    on_gpu, on_cpu = (Trainer(classifier(), device=each, **options) for each in ("auto", "cpu"))
    for step, sizes in enumerate([(4, 2), (0, 4)]):
        share = batch(2 * step + comm.rank, sizes[comm.rank])
        assert on_gpu.step(*share) == pytest.approx(on_cpu.step(*share), rel=ROUNDING)
    for name, expected in on_cpu.weights().items():
        assert_close(on_gpu.weights()[name], expected, ROUNDING)
    assert same_everywhere(comm, saved(on_gpu, tmp_path))
    assert {event.device for event in driver.events} == {comm.rank}


def test_all_gradients_make_one_trip_through_pinned_memory(comm, tmp_path):
    text = """(float[N, 64] x) => (float[N, 3] y) {
        a = MatMul(x, u) b = Mul(a, "a.gamma") y = MatMul(b, v) }"""
    model = parse(text, u=normal(64, 64), v=normal(64, 3), **{"a.gamma": np.float32(0.3)})
    trainer, size = Trainer(model, comm=comm), 4 * 64 * (64 + 3)
    trainer.step(normal(2, 64, seed=comm.rank), [0, 1])
    driver.events.clear()
    trainer.step(normal(2, 64, seed=comm.rank), [0, 1])
    copies = [each for each in driver.events if "load" in each.kind and each.bytes > 512]
    trips = [(each.kind, each.bytes, each.pinned) for each in copies]
    assert trips == [("download", size, True), ("upload", size, True)]
    assert trainer.weights()["a.gamma"] != np.float32(0.3)
    assert same_everywhere(comm, saved(trainer, tmp_path))


def test_the_command_keeps_to_the_gpu_of_its_process(comm, folder):
    if comm.rank == 0:
        onnx.save(classifier(channels=3), "model.onnx")
        np.savez("data.npz", **dict(zip("xy", pictures(12), strict=True)))
    comm.Barrier()
    driver.events.clear()
    driver.opened.clear()
    train("--mpi --steps 1 --batch-size 8 --val-split 0.3")
    assert {event.device for event in driver.events} == {*driver.opened} == {comm.rank}
