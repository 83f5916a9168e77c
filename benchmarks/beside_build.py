"""Times this build beside another, such as the last release, in one run.

    python benchmarks/beside_build.py OTHER_PYTHON [NAME...]

OTHER_PYTHON is the interpreter of an environment that has the other build. A name is a problem
of `ortgrad bench`, or a model to time a training step of: an .onnx file, or `resnet18`. Each build
has a process of its own, the two take turns, and each keeps its best time.
"""

import argparse
import collections
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import ortgrad

THREADS = 2
DEFAULT_NAMES = ("fprop", "dgrad", "wgrad", "resnet18")


def serve():
    """Answers each line of input with a time. It uses public names only, which every build has."""
    for line in sys.stdin:
        request = json.loads(line)
        began = time.perf_counter()
        if "model" in request:
            run = None  # The previous one's memory is freed first.
            run = start(**request)
            best = time.perf_counter() - began
        else:
            best = math.inf
            while (before := time.perf_counter()) < began + request["seconds"] or best == math.inf:
                run()
                best = min(best, time.perf_counter() - before)
        time.sleep(0.05)  # ORT's threads spin for a while, and would slow the other build.
        print(best, flush=True)


def start(model, data):
    feeds = dict(np.load(data))
    target = feeds.pop("target", None)
    if target is not None:
        trainer = ortgrad.Trainer(model, device="cpu", threads=THREADS)
        trainer.step(feeds, target)
        return lambda: trainer.step(feeds, target)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    ortgrad.register(options, device="cpu")
    session = onnxruntime.InferenceSession(model, options)
    return lambda: session.run(None, feeds)


def workloads(names, batch):
    """Yields the family, name, model and arrays of each."""
    import onnx_ir

    from ortgrad.opset.problems.strings import parse_problem
    from ortgrad.tools.bench.instance import Instance
    from ortgrad.tools.bench.standard import select
    from ortgrad.tools.models.resnet import resnet18

    random = np.random.default_rng(0)
    for name in names:
        if name == "resnet18" or name.endswith(".onnx"):
            model = resnet18() if name == "resnet18" else onnx.load(name)
            given = model.graph.input[0]
            sizes = [size.dim_value or 128 for size in given.type.tensor_type.shape.dim[1:]]
            feeds = {given.name: random.standard_normal((batch, *sizes), np.float32)}
            scores = ortgrad.InferenceSession(model, device="cpu").run(None, feeds)[0]
            target = random.integers(scores.shape[1], size=scores[:, 0].shape)
            yield "step", Path(name).name, model, feeds | {"target": target}
            continue
        for label, text in select([name], "fp32").items():
            for layout in ("nchw", "nhwc"):
                instance = Instance.of(parse_problem(text)).in_layout(layout == "nhwc")
                family = f"{label.partition('/')[0]} {layout}"
                yield (
                    family,
                    f"{label} {layout}",
                    onnx_ir.to_proto(instance.model()),
                    instance.inputs,
                )


def ask(worker, **request):
    print(json.dumps(request), file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other_python")
    parser.add_argument("names", nargs="*", default=DEFAULT_NAMES)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--turns", type=int, default=6)
    arguments = parser.parse_args()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ratios = collections.defaultdict(list)
    print(f"{'':32}{'other ms':>10}{'this ms':>10}{'speed':>8}")
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([arguments.other_python, __file__, "--serve"], **pipes) as other,
        subprocess.Popen([sys.executable, __file__, "--serve"], **pipes) as this,
    ):
        files = {"model": f"{folder}/model.onnx", "data": f"{folder}/data.npz"}
        for family, name, model, arrays in workloads(arguments.names, arguments.batch):
            onnx.save(model, files["model"])
            np.savez(files["data"], **arrays)
            ready = [ask(worker, **files) for worker in (other, this)]
            seconds = 1.5 if family == "step" else 0.1
            turns = [
                [ask(worker, seconds=seconds) for worker in (other, this)]
                for _ in range(arguments.turns)
            ]
            before, after = np.min(turns, axis=0)
            ratios[family].append(before / after)
            note = f"  ready in {ready[0]:.1f} and {ready[1]:.1f} s" * (family == "step")
            print(f"{name:32}{before * 1e3:10.2f}{after * 1e3:10.2f}{before / after:8.3f}{note}")
    for family, values in ratios.items():
        print(f"{'geometric mean, ' + family:52}{statistics.geometric_mean(values):8.3f}")


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main()
