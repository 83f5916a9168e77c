"""The fused operators stay as they are for as long as their revision's number does.

Optimized files name that number, and a library with the same one runs its kernels on their nodes.
revision.json records each operator's schema, and what its reference gives for some nodes. The
kernels are held to the reference elsewhere.

After a change, raise REVISION in opset/core/revision.py and in kernels/ort/custom_ops.cc, and run
this file. If no release has the present number yet, run it with --unreleased instead.
"""

import json
import math
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ortgrad
from fuzz.seeds import valid_case
from ortgrad.opset.core.revision import REVISION, REVISION_DOMAIN, REVISION_PREFIX
from ortgrad.opset.core.table import INTERNAL_OPERATORS
from ortgrad.opset.pointwise.operations import OPERATIONS
from ortgrad.opset.pointwise.program import OPCODES
from ortgrad.tools.compare import relative_error
from ortgrad.tools.models.resnet import resnet18
from support.models import bare_session, run_stock

pytestmark = pytest.mark.host_only

RECORD = Path(__file__).with_name("revision.json")
STORED = Path(__file__).with_name("version2") / "optimized.onnx"
STORED_REVISION = 1
CASES, LONGEST_LISTED = 8, 10
ADVICE = "the fused operators changed; see the top of tests/promises/test_revision.py"


def schema(operator):
    ports = (*operator.inputs, None, *operator.outputs)
    words = [f"{p.name}:{p.role.name}{'?' * p.optional}" if p else "->" for p in ports]
    words += [
        f"{a.name}:{a.kind.name}={a.default},{list(a.choices)},{a.least},{a.required}"
        for a in operator.attributes
    ]
    return " ".join(words)


def pattern(shape):
    """Numbers from 0.5 to 2 that no library's generator can change."""
    return (np.arange(math.prod(shape)) * 0.6180339887 % 1 * 1.5 + 0.5).reshape(shape)


def described(array):
    """Short inputs, such as sizes and scales, keep their values."""
    if array is None:
        return None
    listed = array.size <= LONGEST_LISTED or array.dtype.kind in "biu"
    values = array.astype(int if array.dtype.kind in "biu" else float).ravel().tolist()
    return [ir.DataType.from_numpy(array.dtype).name, array.shape, values if listed else None]


def array_of(name, shape, values):
    array = pattern(shape) if values is None else np.reshape(values, shape)
    return array.astype(ir.DataType[name].numpy())


def fingerprint(array):
    """A weighted sum, which changes if any element changes or moves."""
    return float((np.nan_to_num(array, posinf=3, neginf=-3) * pattern(array.shape)).sum())


def results(name, attributes, inputs):
    arrays = [each and array_of(*each) for each in inputs]
    return list(map(fingerprint, INTERNAL_OPERATORS[name].reference(attributes, arrays)))


def opcode_results():
    def result(name):
        if name not in OPERATIONS:
            return 0.0
        operation, samples = OPERATIONS[name], pattern([3, 7]) * 2 - 2
        operands = [row > 0 if i < operation.conditions else row for i, row in enumerate(samples)]
        with np.errstate(all="ignore"):
            return fingerprint(operation.reference(*operands[: operation.arity]))

    return {f"{code} {name}": result(name) for code, name in enumerate(OPCODES)}


def recorded():
    return json.loads(RECORD.read_text())


def test_the_record_is_of_this_revision():
    assert recorded()["revision"] == REVISION, "run tests/promises/test_revision.py"


def test_no_schema_has_changed():
    schemas = {name: schema(operator) for name, operator in INTERNAL_OPERATORS.items()}
    assert schemas == recorded()["schemas"], ADVICE


def test_no_meaning_has_changed():
    assert opcode_results() == pytest.approx(recorded()["opcodes"], rel=1e-9), ADVICE
    for name, attributes, inputs, expected in recorded()["cases"]:
        got = results(name, attributes, inputs)
        assert got == pytest.approx(expected, rel=1e-9, abs=1e-9), f"{name}: {ADVICE}"


def test_the_library_has_this_revision_and_no_other():
    def without_bodies(domain):
        model = ortgrad.convert(stored_original(), optimize=True)
        del model.functions[:]
        for each in (*model.graph.node, *model.opset_import):
            each.domain = domain if each.domain == REVISION_DOMAIN else each.domain
        return model

    bare_session(without_bodies(REVISION_DOMAIN), ours=True)
    with pytest.raises(Exception, match="not a registered function"):
        bare_session(without_bodies(f"{REVISION_PREFIX}{REVISION - 1}"), ours=True)


def stored_original():
    return resnet18(width=2, image=32, classes=4)


def stored_feeds(model):
    return {model.graph.input[0].name: (pattern([2, 3, 32, 32]) - 1).astype(np.float32)}


def test_a_stored_optimized_model():
    """Once the revision has risen, this is the file of an earlier one."""
    model, expected = onnx.load(STORED), np.load(STORED.with_suffix(".npy"))
    sessions = [
        bare_session(model, ours=True),
        bare_session(model),
        bare_session(ortgrad.lower(STORED)),
        ortgrad.InferenceSession(STORED),
    ]
    for session in sessions:
        assert relative_error(session.run(None, stored_feeds(model))[0], expected) <= 1e-5


def write_record():
    cases = []
    for name in sorted(INTERNAL_OPERATORS):
        for seed in range(CASES):
            case = valid_case(random.Random(seed), name)
            attributes = INTERNAL_OPERATORS[name].parse_attributes(case.attributes)
            inputs = list(map(described, case.inputs))
            cases.append([name, attributes, inputs, results(name, attributes, inputs)])
    schemas = {name: schema(INTERNAL_OPERATORS[name]) for name in sorted(INTERNAL_OPERATORS)}
    head = {"revision": REVISION, "schemas": schemas, "opcodes": opcode_results(), "cases": "CASES"}
    lines = ",\n".join(f"  {json.dumps(case)}" for case in cases)
    RECORD.write_text(json.dumps(head, indent=1).replace('"CASES"', f"[\n{lines}\n ]") + "\n")


def write_stored_model():
    original = stored_original()
    STORED.parent.mkdir(exist_ok=True)
    onnx.save(ortgrad.convert(original, optimize=True), STORED)
    np.save(STORED.with_suffix(".npy"), run_stock(original, stored_feeds(original))[0])


if __name__ == "__main__":
    if sys.argv[1:] != ["--unreleased"] and recorded()["revision"] >= REVISION:
        sys.exit(f"Revision {REVISION} is recorded. Raise it, unless it is --unreleased.")
    write_record()
    if REVISION == STORED_REVISION:
        write_stored_model()
