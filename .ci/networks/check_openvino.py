"""Validates OpenVINO's traces of published networks, and exits with 1 on a wrong verdict.

    python check_openvino.py FOLDER [NAME...]

Each trace must pass as it is, and a fault that is planted in it must be named.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import openvino
from check import FEEDS

import ortgrad

NETWORKS = ("minilm", "minilm_quantized", "dinov2", "detr")


def openvino_trace(path: Path, feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Follows the recipe in docs/validation.md."""
    model = onnx.load(path)
    names = [name for node in model.graph.node for name in node.output if name]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    core = openvino.Core()
    network = core.read_model(model.SerializeToString())
    compiled = core.compile_model(network, "CPU", {"EXECUTION_MODE_HINT": "ACCURACY"})
    return feeds | dict(zip(names, compiled(feeds).to_tuple(), strict=True))


def is_judged_rightly(path: Path) -> bool:
    trace = openvino_trace(path, FEEDS[path.stem])
    report = ortgrad.validate(path, trace=trace)
    wrong = [node for node in report.nodes if node.verdict != "pass"]
    print(f"{path.stem}: {len(report.nodes) - len(wrong)} of {len(report.nodes)} nodes pass")
    for item in (*wrong[:10], *report.outputs):
        print(f"  {item}")

    # A Div ends a spelt-out layer norm, which OpenVINO fuses, so its bound is the widest it can be.
    nodes = onnx.load(path, load_external_data=False).graph.node
    victim = [node for node in nodes if node.op_type in ("Div", "LayerNormalization")][-1]
    damaged = trace[victim.output[0]].copy()
    damaged.flat[np.abs(damaged).argmax()] *= 1.001
    named = ortgrad.validate(path, trace=trace | {victim.output[0]: damaged}).first_failure
    print(f"  a fault of 0.1% in one element of {victim.name!r} fails {named!r}", flush=True)
    return report.ok and not wrong and named == victim.name


if __name__ == "__main__":
    folder, names = Path(sys.argv[1]), sys.argv[2:] or NETWORKS
    verdicts = [is_judged_rightly(folder / f"{name}.onnx") for name in names]
    sys.exit(not all(verdicts))
