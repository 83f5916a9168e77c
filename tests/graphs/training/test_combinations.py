"""Restored norms work with each rank, type and option, on any device."""

import numpy as np
import pytest

from ortgrad import InferenceSession, Trainer
from ortgrad.tools.compare import relative_error
from support.models import parse
from support.training import normal


def folded(rank, dtype):
    kind, axes = {"f4": "float", "f2": "float16"}[dtype], ", ".join("DHW"[:rank])
    weights = {
        "w1": normal(8, 2, *[3] * rank, scale=0.3),
        "b1": normal(8),
        "w2": normal(8, 6, *[2] * rank, scale=0.2),
        "head_w": normal(3, 6),
        "head_b": normal(3),
    }
    return parse(
        f"""({kind}[N, 2, {axes}] x) => ({kind}[N, 3] y) {{
            getitem = Conv<auto_pad = "SAME_UPPER", strides = {[2] * rank}>(x, w1, b1)
            a = Relu(getitem)
            getitem_3 = ConvTranspose(a, w2)
            b = Relu(getitem_3)
            c = GlobalAveragePool(b)
            d = Flatten(c)
            y = Gemm<transB = 1>(d, head_w, head_b)
        }}""",
        **{name: array.astype(dtype) for name, array in weights.items()},
    )


def squared_error(outputs, labels):
    error = outputs["y"] - np.eye(3)[labels]
    return np.square(error).mean(), {"y": 2 * error / error.size}


@pytest.mark.parametrize(
    ("rank", "dtype", "options"),
    [
        pytest.param(1, "f4", {"ema": 0.5}, marks=pytest.mark.host_only),
        pytest.param(3, "f4", {"classes": 3, "lr_scales": "auto"}, marks=pytest.mark.host_only),
        (2, "f2", {"accumulate": 2, "ema": 0.5, "loss": squared_error}),
    ],
)
def test_a_restored_model_resumes_and_is_written_as_it_was_trained(rank, dtype, options, tmp_path):
    trainer = Trainer(folded(rank, dtype), threads=1, **options)
    x, labels = normal(8, 2, *[4] * rank).astype(dtype), np.arange(8) % 3
    rounding = 20 * np.finfo(dtype).eps  # Each of three layers rounds its weights and its result.
    (before,) = trainer.evaluate(x)
    trainer.calibrate([x])
    assert trainer.restored_norms == ("w1", "w2")
    assert relative_error(trainer.evaluate(x)[0], before) <= rounding

    for size in (8, 8, 1):
        trainer.step(x[:size], labels[:size])
    trainer.update_statistics([x])
    trainer.save(tmp_path / "run.ckpt")
    resumed = Trainer.load(tmp_path / "run.ckpt", threads=1, loss=options.get("loss"))
    for _ in range(2):
        assert resumed.step(x, labels) == trainer.step(x, labels)
    assert resumed.steps == 5 // options.get("accumulate", 1)

    resumed.export(tmp_path / "tuned.onnx")
    (written,) = InferenceSession(tmp_path / "tuned.onnx", threads=1).run(None, {"x": x})
    assert relative_error(written, trainer.evaluate(x)[0]) <= rounding
