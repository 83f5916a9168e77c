"""Writes docs/coverage.md from the operators' records. A test holds the page to them."""

from pathlib import Path

import onnx

from ortgrad.graphs.autodiff.rules import RULES
from ortgrad.graphs.convert.mapping.apply import RULES as MAPPED
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.schemas import schema_of
from ortgrad.opset.standard.table import CONTRIB, STANDARD

PAGE = Path(__file__).parents[1] / "docs" / "coverage.md"
INTRODUCTION = """# Operator coverage

<!-- Written by scripts/operator_table.py. Change the records in opset/, not this page. -->

A model may hold any operator that ONNX Runtime runs. These are the ones that ortgrad knows. Any
other has no gradient, and `validate` calls it unchecked if it computes floats.
[Extending](extending.md) shows how to add one.

| Column | Entry | Means |
|---|---|---|
| [Gradient](gradients.md) | Yes | It has a rule, or its parts or subgraphs have |
| | Zero | It is flat between its jumps |
| | Straight-through | Its rounding to integers counts as the identity |
| | n/a | It has no float result, or its results depend on no float input's values |
| | No | A gradient that must pass through it is an error |
| Our kernels | Yes | It can run as [our operators](architecture.md#internal-operators) |
| | Parts | It can be split into simpler operators, and those that have a kernel of ours run on it |
| | No | ONNX Runtime runs it |
| [Bound](numerics.md#arithmetic) | Exact | Any difference from the reference fails |
| | Own | It has an error bound of its own |
| | Parts | Its bound is carried through its parts, or its subgraphs |
| | Ties | As Exact or Own, but a [tie](numerics.md#ties) may go either way |
| | None | It is random, and stays unchecked |
"""
HEADER = "| Operator | Gradient | Our kernels | Bound |\n|---|---|---|---|"
HAS_SUBGRAPHS = Trait.BRANCHES | Trait.REPEATS
COMPUTES_NOTHING = Trait.CASTS | Trait.MOVES_DATA | Trait.SELECTS | Trait.CONTAINER
# Raising the opset for a gradient replaces these.
REPLACED = {"Scatter": "ScatterElements", "Upsample": "Resize"}
# These have no gradient, although others with their traits have.
WITHOUT_GRADIENT = ("DynamicQuantizeLSTM", "MatMulBnb4", "SequenceMap")


def maps_floats(record):
    """Whether the operator's schema lets floats both in and out."""
    newest = schema_of(record.name, onnx.defs.onnx_opset_version(), record.domain)
    sides = (newest.inputs, newest.outputs) if newest else ()
    types = (" ".join(each for port in ports for each in port.types) for ports in sides)
    return record.reads != 0 and all("(float)" in each for each in types)


def gradient(record):
    name = REPLACED.get(record.name, record.name)
    if name in WITHOUT_GRADIENT or record.traits & Trait.BLOCKED:
        return "No"
    if record.traits & Trait.QUANTIZED:
        return "Straight-through"
    if (record.domain, name) in RULES or record.traits & HAS_SUBGRAPHS:
        return "Zero" if record.traits & Trait.STEPWISE else "Yes"
    if not maps_floats(record):
        return "n/a"
    # Sequences are replaced by their tensors before a model is differentiated.
    return "Yes" if record.traits & Trait.CONTAINER and "Sequence" in name else "No"


def kernels(record):
    if record.fast or (not record.domain and record.name in MAPPED):
        return "Yes"
    splits = record.decomposition and not record.traits & (Trait.BLOCKED | Trait.QUANTIZED)
    return "Parts" if splits else "No"


def bound(record):
    if own := record.bound:
        if own.by_node or own.arithmetic:
            return "Exact" if record.traits & Trait.CASTS else "Own"
        return "Ties" if own.decide else "Exact"
    if record.traits & COMPUTES_NOTHING:
        return "Exact"
    if record.decomposition or record.traits & HAS_SUBGRAPHS:
        return "Parts"
    return "None" if record.traits & Trait.RANDOM or maps_floats(record) else "Exact"


def section(title, records):
    rows = (
        f"| {record.name} | {gradient(record)} | {kernels(record)} | {bound(record)} |"
        for record in sorted(records, key=lambda record: record.name.lower())
    )
    return "\n".join([f"## {title}\n", HEADER, *rows, ""])


def page():
    sections = [INTRODUCTION, section("ONNX", STANDARD.values())]
    for domain in sorted({domain for domain, _ in CONTRIB}):
        title = f"`{domain}`" if domain else "ONNX Runtime's additions to the default domain"
        sections.append(section(title, [r for r in CONTRIB.values() if r.domain == domain]))
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
