"""Holds inference and a training step of each network in `zoo.py` to PyTorch's, in float64.

    python check_zoo.py FOLDER [NAME...]

Nothing was tuned on these, so they show what the passes do to graphs that nobody foresaw.
It needs torch, torchvision, timm and transformers, and exits with 1 if any network falls short.
"""

import copy
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from zoo import BATCH, NAMES, created, norms

import ortgrad
from ortgrad.tools.compare import relative_error

LABELS = np.arange(BATCH)
# Random networks amplify rounding by very different factors. So the yardstick is how far PyTorch's
# results move if every weight is off by as much as a float32 sum of 1,024 terms, 2^-24 · √1024.
# The margin is there because a few flipped Relus can make most of that.
NUDGE, MARGIN = 2**-19, 4


def exported(network: torch.nn.Module, x: torch.Tensor, path: Path, *, folded: bool) -> Path:
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": [0], "y": [0]}}
    with torch.no_grad():
        torch.onnx.export(network, (x,), path, dynamo=False, do_constant_folding=folded, **names)
    return path


def in_pytorch(
    network: torch.nn.Module, x: torch.Tensor, batch_norm: str, nudge: float
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Returns the scores, and the gradient of each weight."""
    network = copy.deepcopy(network).double()
    for weight in network.parameters():
        weight.data *= 1 + nudge * torch.randn_like(weight)
    for norm in norms(network):
        norm.train(batch_norm == "batch")
    scores = network(x.double())
    torch.nn.functional.cross_entropy(scores, torch.from_numpy(LABELS)).backward()
    weights = network.named_parameters()
    return scores.detach().numpy(), {n: w.grad.numpy() for n, w in weights if w.grad is not None}


def in_ortgrad(path: Path, x: torch.Tensor, batch_norm: str) -> dict[str, np.ndarray]:
    """Returns the gradient of each weight that trains by default."""
    trainer = ortgrad.Trainer(path, optimizer=ortgrad.SGD(1.0), batch_norm=batch_norm)
    before = trainer.weights()
    trainer.step(x.numpy(), LABELS)
    after = trainer.weights()
    return {name: before[name] - after[name] for name in trainer.trained}


def agrees(what: str, got: np.ndarray, *theirs: np.ndarray, least: float = 0) -> bool:
    expected, nudged = theirs
    error = relative_error(got, expected)
    allowed = MARGIN * max(relative_error(nudged, expected), least)
    print(f"  {what}: an error of {error:.1e}, of {allowed:.1e} allowed", flush=True)
    return error <= allowed < 1 / 2  # With more allowed, even a wrong result would pass.


def check(folder: Path, name: str) -> bool:
    network, x = created(name)
    usual = exported(network, x, folder / "usual.onnx", folded=True)
    named = exported(network, x, folder / "named.onnx", folded=False)
    results = [bool(np.isfinite(ortgrad.Trainer(usual).step(x.numpy(), LABELS)))]
    for batch_norm in ("frozen", "batch") if norms(network) else ("frozen",):
        scores, gradients = zip(
            *(in_pytorch(network, x, batch_norm, nudge) for nudge in (0, NUDGE)), strict=True
        )
        if batch_norm == "frozen":
            (got,) = ortgrad.InferenceSession(usual).run(None, {"x": x.numpy()})
            results.append(agrees("scores", got, *scores))
        ours = in_ortgrad(named, x, batch_norm)
        wanted = {each: g for each, g in gradients[0].items() if g.size > 1}  # Scalars stay fixed.
        if missing := [each for each, g in wanted.items() if each not in ours and g.any()]:
            print(f"  not trained: {missing}")
        joined = (
            np.concatenate([side[each].ravel() for each in wanted if each in ours])
            for side in (ours, *gradients)
        )
        # The nudge may happen to flip no Relu. An error that does counts by its square root.
        flips = relative_error(scores[1], scores[0]) ** 0.5
        results += [agrees(f"{batch_norm} step", *joined, least=flips), not missing]
    return all(results)


def main(folder: Path, names: list[str]) -> int:
    warnings.simplefilter("ignore")
    folder.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in names or NAMES:
        print(name, flush=True)
        if not check(folder, name):
            failed.append(name)
    for name in failed:
        print(f"FAIL: {name}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
