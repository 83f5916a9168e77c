"""Folded batch norm is put back, and running statistics fit the weights that are written."""

import numpy as np
import onnx
import pytest

from ortgrad import SGD, AdamW, Trainer, TrainingWarning, convert
from ortgrad.graphs.files.loading import load_model
from ortgrad.graphs.ir.parameters import trainable
from ortgrad.graphs.training.norms.folded import folded_convolutions
from ortgrad.tools.compare import relative_error
from support.models import EXPORTED, bare_session, parse, run_stock
from support.training import batch, bits, classifier, normal, train

pytestmark = pytest.mark.host_only

FOLDED = {
    "mb.dynamo.eval.bf16-op22.onnx",
    "mb.dynamo.eval.f32.onnx",
    "unet.dynamo.eval.autocast-op22.onnx",
    "unet.dynamo.eval.f32-freshinit.onnx",
    "unet.dynamo.eval.f32.onnx",
    "unet.legacy.eval.bf16.onnx",
}
ROUNDING = 1e-5


def found_in(source):
    model = load_model(source)
    return folded_convolutions(model, {value.name for value in trainable(model)})


def folded():
    """Its results have the names that PyTorch's exporter leaves. The second layer has no bias."""
    return parse(
        """(float[N, 2, H, W] x) => (float[N, 3] y) {
            getitem = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
            a = Relu(getitem)
            getitem_3 = ConvTranspose<strides = [2, 2]>(a, w2)
            b = Relu(getitem_3)
            c = GlobalAveragePool(b)
            d = Flatten(c)
            y = Gemm<transB = 1>(d, head_w, head_b)
        }""",
        w1=normal(8, 2, 3, 3) * np.exp(normal(8, 1, 1, 1)),
        b1=normal(8),
        w2=normal(8, 6, 2, 2, scale=0.1),
        head_w=normal(3, 6, scale=0.5),
        head_b=normal(3),
    )


def written(trainer, folder):
    trainer.export(folder / "tuned.onnx")
    return onnx.load(folder / "tuned.onnx")


def test_folding_is_noticed_in_every_export_that_has_it():
    assert {path.name for path in EXPORTED.glob("*.onnx") if found_in(path)} == FOLDED


@pytest.mark.parametrize(("spread", "expected"), [(0.4, 11), (0.1, 0), (0, 0)])
def test_without_names_the_sizes_of_the_filters_tell(spread, expected):
    layers = [f"c{i} = Conv(r{i}, w{i}, b{i}) r{i + 1} = Relu(c{i})" for i in range(12)]
    weights = {f"b{i}": normal(32, seed=i) for i in range(12)}
    for i in range(12):
        gains = np.exp(normal(32, 1, 1, 1, seed=i, scale=spread))
        weights[f"w{i}"] = normal(32, 32, 1, 1, seed=i) * gains
    graph = f"(float[N, 32, 4, 4] r0) => (float[N, 32, 4, 4] r12) {{ {' '.join(layers)} }}"
    assert len(found_in(parse(graph, **weights))) == expected


def test_filters_of_one_weight_tell_nothing():
    layers = [f"r{i + 1} = Conv<group = 32>(r{i}, w{i}, b{i})" for i in range(12)]
    weights = {f"b{i}": normal(32, seed=i) for i in range(12)}
    weights |= {f"w{i}": normal(32, 1, 1, 1, seed=i) for i in range(12)}
    graph = f"(float[N, 32, 4, 4] r0) => (float[N, 32, 4, 4] r12) {{ {' '.join(layers)} }}"
    assert found_in(parse(graph, **weights)) == []


def test_restored_norms_change_nothing_until_training_does():
    trainer = Trainer(folded(), optimizer=SGD(0.0), threads=1)
    as_it_is = Trainer(folded(), batch_norm="file", threads=1)
    assert (trainer.restored_norms, as_it_is.restored_norms) == (("w1", "w2"), ())
    before = as_it_is.weights()
    assert bits(trainer.weights()) == bits(before | {"w2_bias": np.zeros(6, np.float32)})
    assert train(trainer, [0]) == pytest.approx(train(as_it_is, [0]), rel=ROUNDING)
    for name, array in before.items():
        assert relative_error(trainer.weights()[name], array) < ROUNDING


def test_the_written_file_has_its_own_nodes_and_computes_what_was_trained(tmp_path):
    trainer = Trainer(folded(), optimizer=AdamW(0.02), ema=0.5, threads=1)
    trainer.calibrate(batch(step)[0] for step in range(3))
    losses = [trainer.step(*batch(step, 16)) for step in range(30)]
    assert max(losses[-3:]) < losses[0] / 2
    model, (feeds, _) = written(trainer, tmp_path), batch(50)
    assert [node.op_type for node in model.graph.node] == [n.op_type for n in folded().graph.node]
    assert {each.name for each in model.graph.initializer} == {*trainer.weights(), *trainer.trained}
    assert relative_error(run_stock(model, feeds)[0], trainer.evaluate(feeds)[0]) < ROUNDING


def test_a_converted_file_gets_the_same_norms_though_it_asks_a_filter_for_its_shape():
    converted, plain = (Trainer(model, threads=1) for model in (convert(folded()), folded()))
    assert converted.restored_norms == plain.restored_norms == ("w1", "w2")
    assert train(converted, range(3)) == pytest.approx(train(plain, range(3)), rel=ROUNDING)


def test_calibration_waits_for_the_end_of_an_update():
    """It rescales the filters, so gradients from before and after it cannot be added."""
    parts = Trainer(folded(), optimizer=SGD(0.1), accumulate=2, threads=1)
    as_it_is = Trainer(folded(), batch_norm="file", threads=1)
    parts.step(*batch(0, 2))
    assert parts.step(*batch(1)) == pytest.approx(as_it_is.step(*batch(1)), rel=ROUNDING)
    assert not parts._engine.state.progress.calibrated
    parts.step(*batch(2))
    assert parts._engine.state.progress.calibrated


def test_a_frozen_layer_gets_no_norm():
    trainer = Trainer(folded(), freeze="w1", threads=1)
    before = trainer.weights()["w1"]
    train(trainer, [0, 1])
    assert trainer.restored_norms == ("w2",) and np.array_equal(trainer.weights()["w1"], before)


def test_a_few_examples_train_the_model_as_the_file_has_it():
    trainer, as_it_is = (
        Trainer(folded(), batch_norm=mode, threads=1) for mode in ("batch", "file")
    )
    feeds, labels = batch(0, 2)
    assert trainer.step(feeds, labels) == pytest.approx(as_it_is.step(feeds, labels), rel=ROUNDING)
    before = trainer.evaluate(feeds)[0]
    trainer.calibrate([batch(1)[0]])
    assert relative_error(trainer.evaluate(feeds)[0], before) < ROUNDING


def test_a_checkpoint_and_set_weights_keep_a_restored_model(tmp_path):
    trainer, (feeds, _) = Trainer(folded(), threads=1), batch(50)
    train(trainer, [0, 1])
    trainer.save(tmp_path / "run.ckpt")
    resumed = Trainer.load(tmp_path / "run.ckpt", threads=1)
    assert train(resumed, [2]) == train(trainer, [2])
    weights = trainer.weights() | {"b1": normal(8, seed=5)}
    resumed.set_weights({"b1": weights["b1"]})
    assert bits(resumed.weights()) == bits(weights)
    resumed.lr, before = 0, resumed.evaluate(feeds)[0]
    train(resumed, [3])
    assert relative_error(resumed.evaluate(feeds)[0], before) < ROUNDING


def test_the_training_graph_keeps_its_state_as_the_file_has_it(tmp_path):
    trainer, path = Trainer(folded(), optimizer=SGD(0.01), threads=1), tmp_path / "step.onnx"
    with pytest.warns(TrainingWarning, match="call calibrate first"):
        trainer.export_training_graph(path)
    train(trainer, [0])
    trainer.export_training_graph(path)
    session, state = bare_session(onnx.load(path), ours=True), {}
    names = [each.name for each in session.get_outputs() if each.name.startswith("next/")]
    for step in (1, 2):
        feeds, labels = batch(step)
        given = {"train/target": labels, "train/learning_rate": np.array(0.01, np.float32)}
        values = session.run(names, feeds | given | state)
        state = {name[5:]: value for name, value in zip(names, values, strict=True)}
    train(trainer, [1, 2])
    for name, array in trainer.weights().items():
        assert relative_error(state[name], array) < ROUNDING


def normalised(statistics="m, v", before="", shape="N, 2, H, W", momentum=0.9, **more):
    return parse(
        f"(float[{shape}] x) => (float[{shape}] y) {{ {before} "
        f"y = BatchNormalization<momentum = {momentum}>(x, s, b, {statistics}) }}",
        **{"s": normal(2), "b": normal(2, seed=1), "m": np.zeros(2, "f4"), "v": np.ones(2, "f4")}
        | more,
    )


def step_on(trainer, x):
    trainer.step(x, np.zeros_like(x))
    return trainer.weights()


@pytest.mark.parametrize(("momentum", "kept"), [(0.999, 0.9), (0.5, 0.5)])
def test_running_statistics_follow_whatever_the_momentum(momentum, kept):
    x = normal(3, 2, 4, 4) + 5
    weights = step_on(Trainer(normalised(momentum=momentum), loss="mse"), x)
    np.testing.assert_allclose(weights["m"], (1 - kept) * x.mean((0, 2, 3)), rtol=ROUNDING)


def test_statistics_that_are_read_once_for_each_example_get_the_mean():
    tiles = "two = Constant<value_ints = [2]>() mm = Tile(m, two) vv = Tile(v, two)"
    model = normalised("mm, vv", tiles, "1, 4, 3, 3", 0.0, s=normal(4), b=normal(4, seed=1))
    x = normal(1, 4, 3, 3)
    weights = step_on(Trainer(model, loss="mse"), x)
    for name, each in (("m", x.mean((2, 3))), ("v", x.var((2, 3)))):
        np.testing.assert_allclose(weights[name], each.reshape(2, 2).mean(0), atol=1e-6)


@pytest.mark.parametrize(
    "supply",
    [
        "mm = Constant<value = float[2] {0, 0}>() vv = Constant<value = float[2] {1, 1}>()",
        "mm = Neg(m) vv = Exp(v)",
    ],
)
def test_a_model_is_written_as_it_was_trained_however_it_gets_its_statistics(supply, tmp_path):
    trainer = Trainer(normalised("mm, vv", supply, momentum=0.0), loss="mse", optimizer=SGD(0.0))
    x = normal(3, 2, 4, 4) + 5
    loss = trainer.step(x, np.zeros_like(x))
    (y,) = run_stock(written(trainer, tmp_path), {"x": x})
    assert np.square(y).mean() == pytest.approx(loss, rel=ROUNDING)


def test_one_value_for_each_channel_leaves_the_statistics_alone():
    trainer, frozen = (Trainer(normalised(), loss="mse", batch_norm=m) for m in ("batch", "frozen"))
    x = normal(1, 2, 1, 1)
    assert bits(step_on(trainer, x)) == bits(step_on(frozen, x))
    assert (step_on(trainer, normal(1, 2, 3, 1))["m"] != 0).all()


def test_statistics_are_measured_anew_over_all_the_batches():
    trainer, x = Trainer(normalised(), loss="mse"), normal(7, 2, 1, 1) * 3 + 5
    trainer.update_statistics([x[:2], x[2:4] * np.nan, x[2:4], x[4:]])
    np.testing.assert_allclose(trainer.weights()["m"], x.mean((0, 2, 3)), rtol=ROUNDING)
    np.testing.assert_allclose(trainer.weights()["v"], x.var((0, 2, 3)), rtol=ROUNDING)


def test_measuring_serves_the_average_and_disturbs_no_step():
    trainer, undisturbed = (Trainer(classifier(0), ema=0.9, optimizer=SGD(0.5)) for _ in range(2))
    (feeds, labels), losses = batch(9), train(trainer, [0, 1])
    trainer.update_statistics([feeds])
    (z,) = trainer.evaluate(feeds)
    assert losses + train(trainer, [2]) == train(undisturbed, [0, 1, 2])

    average = Trainer(classifier(0), optimizer=SGD(0.5))
    weights = average.weights()
    for step in (0, 1):
        train(average, [step])
        weights = {name: 0.9 * weights[name] + 0.1 * w for name, w in average.weights().items()}
    average.set_weights(weights)
    expected = (np.log(np.exp(z).sum(1)) - z[np.arange(len(z)), labels]).mean()
    assert average.step(feeds, labels) == pytest.approx(expected, rel=ROUNDING)
