"""Checks that a converted model means what the original did."""

import warnings

import numpy as np

import ortgrad
from ortgrad.graphs.convert.api import convert_model
from ortgrad.graphs.reference.evaluate import evaluate
from support.models import bare_session, run_stock, unmapped


def run_mapped(model, feeds, **options):
    """Our results, once the lowered model and the reference are seen to give the same."""
    with warnings.catch_warnings(action="error", category=ortgrad.ConversionWarning):
        converted = ortgrad.convert(model, **options)
    assert not unmapped(converted)
    ours = ortgrad.InferenceSession(converted).run(None, feeds)
    reference = evaluate(convert_model(model).model, feeds).values()
    for others in (run_stock(ortgrad.lower(converted), feeds), reference):
        for mine, other in zip(ours, others, strict=True):
            np.testing.assert_allclose(mine, other, rtol=1e-6, atol=1e-6)
    return ours


def assert_means_the_same(model, feeds, **options):
    expected = bare_session(model).run(None, feeds)
    for got, value in zip(run_mapped(model, feeds, **options), expected, strict=True):
        np.testing.assert_allclose(got, value, rtol=1e-6, atol=1e-6, strict=True)
