"""What `ortgrad train` decides when no flag does: the length, the rates and batch norm's mode."""

import numpy as np
import onnx
import pytest

from ortgrad import Trainer
from support.train_command import train, workplace
from support.training import normal, two_layers

pytestmark = [pytest.mark.host_only, pytest.mark.usefixtures(workplace.__name__)]


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("--batch-size 4", 200),
        ("--batch-size 20", 40),
        ("--batch-size 20 --epochs 5", 10),
        ("--batch-size 2 --accumulate 2", 200),
    ],
)
def test_a_small_data_set_gets_more_epochs(flags, steps):
    train(f"--val-split 0 {flags}")
    assert Trainer.load("out.ckpt").steps == steps


def tuned(flags):
    """Returns how far one step moves each weight of a trained model."""
    onnx.save(two_layers(trained=True, norm=True), "model.onnx")
    np.savez("data.npz", x=normal(8, 32, 2, 2), y=np.arange(8) % 5)
    train(f"--steps 1 --val-split 0 --schedule constant --weight-decay 0 {flags}")
    before, after = Trainer("model.onnx").weights(), Trainer.load("out.ckpt").weights()
    return {name: np.median(np.abs(after[name] - before[name])) for name in before}


def test_a_rate_that_is_given_holds_for_every_layer():
    assert tuned("")["w"] > 5e-3
    assert tuned("--lr 1e-3")["w"] == pytest.approx(1e-3, rel=1e-2)


def test_a_factor_for_some_weights_leaves_the_others_their_fitted_rates():
    fitted, moved = tuned(""), tuned("--lr-scale head=3")
    assert moved["w"] == fitted["w"] and moved["head"] == pytest.approx(3e-3, rel=1e-2)
    assert tuned("--lr-scale w=2")["w"] == pytest.approx(2e-3, rel=1e-2)


def test_a_model_whose_weights_are_constant_nodes_is_known_to_be_trained():
    model = two_layers(trained=True, norm=True)
    for tensor in model.graph.initializer:
        model.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
        )
    del model.graph.initializer[:]
    onnx.save(model, "model.onnx")
    np.savez("data.npz", x=normal(8, 32, 2, 2), y=np.arange(8) % 5)
    assert "Batch norm stays frozen" in train("--steps 1 --batch-size 2").stderr


def test_a_few_examples_do_not_normalise_a_trained_model_unless_that_is_asked_for():
    assert tuned("--batch-size 2")["m"] == 0
    assert tuned("--batch-size 2 --batch-norm batch")["m"] > 0
