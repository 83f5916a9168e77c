"""Settles what a new trainer holds: the norms that it puts back, and each parameter's rate."""

import dataclasses

from ortgrad.graphs.training.build.forward import HeldModel
from ortgrad.graphs.training.build.model_import import ImportedModel
from ortgrad.graphs.training.norms.restored import choose_norms
from ortgrad.graphs.training.rates import automatic_scales
from ortgrad.graphs.training.settings import Settings


def plan(taken: ImportedModel, settings: Settings, *, fits_rates: bool) -> HeldModel:
    """Returns the model to train, with its folded batch norms restored.

    With `fits_rates`, each parameter that the settings give no factor gets an automatic one.
    """
    held = _with_norms(taken, settings)
    if not fits_rates:
        return held
    scales = {**automatic_scales(held, taken.new_head), **held.settings.lr_scales}
    return dataclasses.replace(held, settings=dataclasses.replace(held.settings, lr_scales=scales))


def _with_norms(taken: ImportedModel, settings: Settings) -> HeldModel:
    """Puts back the folded batch norms, where the settings let a layer change."""
    if settings.batch_norm != "batch":
        return HeldModel(taken.weightless, settings, taken.weight)
    stopped = (name for name, scale in settings.lr_scales.items() if scale == 0)
    fixed = {*settings.frozen, *stopped, *taken.new_head}
    weightless, weights, norms = choose_norms(taken.weightless, taken.weight, fixed)
    # A norm's scale and bias belong to the group of the layer's bias, or else of its filter.
    scales, no_decay = dict(settings.lr_scales), set(settings.no_decay)
    for norm in norms:
        like = norm.bias if norm.bias in taken.weightless.parameters else norm.weight
        scales |= dict.fromkeys((norm.scale, norm.bias), scales[like]) if like in scales else {}
        no_decay |= {norm.scale, norm.bias} if like in no_decay else set()
    settings = dataclasses.replace(
        settings, restored_norms=norms, lr_scales=scales, no_decay=sorted(no_decay)
    )
    return HeldModel(weightless, settings, weights)
