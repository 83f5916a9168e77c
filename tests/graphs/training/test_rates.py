"""`lr_scales="auto"` fits the rate to the layers of a trained model, and leaves a new one alone."""

import numpy as np
import pytest

from ortgrad import AdamW, Trainer
from ortgrad.graphs.training.norms.restored import FILTER_SIZE
from ortgrad.graphs.training.rates import MOST_SHARE
from support.training import normal, two_layers

pytestmark = pytest.mark.host_only


def first_changes(model, **options):
    """Adam's first step moves each weight by its rate."""
    optimizer = AdamW(1e-3, weight_decay=0)
    trainer = Trainer(model, classes=3, optimizer=optimizer, lr_scales="auto", threads=1, **options)
    before = trainer.weights()
    trainer.step(normal(8, 32, 2, 2), np.arange(8) % 3)
    return {name: np.median(np.abs(trainer.weights()[name] - before[name])) for name in before}


@pytest.mark.parametrize(
    ("trained", "norm", "options", "share"),
    [
        (False, False, {}, 1),
        (False, True, {}, 1),
        (True, False, {}, MOST_SHARE),
        (True, True, {}, 0.5 / FILTER_SIZE),
        (True, True, {"batch_norm": "frozen"}, MOST_SHARE),
    ],
)
def test_the_share_of_a_filter_and_of_a_new_head(trained, norm, options, share):
    changes = first_changes(two_layers(trained=trained, norm=norm), **options)
    assert changes["w"] == pytest.approx(1e-3 * share, rel=1e-2)
    assert changes["head"] == pytest.approx(1e-3, rel=1e-2)
