"""A trainer whose state lives on the device."""

import numpy as np
import pytest

from ortgrad import SGD, Trainer
from support.training import batch, classifier, saved, train

pytestmark = pytest.mark.cuda


def test_steps_evaluation_and_checkpoints_follow_the_cpu(tmp_path):
    import cupy

    options = {"optimizer": SGD(0.1, 0.9), "freeze": "norm_shift"}
    gpu, cpu = (Trainer(classifier(), device=device, **options) for device in ("cuda", "cpu"))
    feeds, labels = batch(9)
    for step in range(3):
        assert train(gpu, [step]) == pytest.approx(train(cpu, [step]), rel=1e-5)
        np.testing.assert_allclose(gpu.evaluate(feeds)[0], cpu.evaluate(feeds)[0], atol=1e-5)

    gpu.save(tmp_path / "run.ckpt")
    resumed = Trainer.load(tmp_path / "run.ckpt", device="cuda")
    assert resumed.step(cupy.asarray(feeds["x"]), cupy.asarray(labels)) == gpu.step(feeds, labels)
    assert saved(resumed, tmp_path) == saved(gpu, tmp_path)
