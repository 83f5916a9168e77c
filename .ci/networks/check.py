"""Validates and trains published networks, and exits with 1 if any of them falls short.

    python check.py FOLDER [NAME...]

`fetch.py` fills the folder. Every node must pass, apart from random ones, which cannot be judged.
"""

import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np

import ortgrad
from ortgrad.graphs.files.loading import load_model
from ortgrad.opset.core.table import has_trait
from ortgrad.opset.core.traits import Trait

STEPS = 6
RANDOM = np.random.default_rng(0)

# These are "the cat sat on the mat." and "i love this film!", padded, in BERT's vocabulary.
TOKENS = np.array(
    [
        [101, 1996, 4937, 2938, 2006, 1996, 13523, 1012, 102],
        [101, 1045, 2293, 2023, 2143, 999, 102, 0, 0],
    ]
)
SENTENCES = {"input_ids": TOKENS, "attention_mask": np.sign(TOKENS), "token_type_ids": 0 * TOKENS}
# This is "hello" in Piper's phonemes, with its start, its end and a pad after each.
PHONEMES = np.array([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]])
SPEECH = {
    "input": PHONEMES,
    "input_lengths": np.array([PHONEMES.size]),
    "scales": np.array([0.667, 1, 0.8], np.float32),
}
FEEDS = {
    "minilm": SENTENCES,
    "minilm_quantized": SENTENCES,
    "piper": SPEECH,
    "dinov2": {"pixel_values": RANDOM.standard_normal((2, 3, 56, 70), np.float32)},
    "detr": {"pixel_values": RANDOM.standard_normal((2, 3, 64, 96), np.float32)},
}
# A quantised weight changes only once its master has moved by half a step, so it needs more.
RATES = {"minilm": 5e-5, "minilm_quantized": 5e-4, "dinov2": 5e-6, "detr": 1e-5}
BOXES = RANDOM.uniform(0.3, 0.6, (2, 1, 4)).astype(np.float32).repeat(100, axis=1)


def validates(path: Path) -> bool:
    report = ortgrad.validate(path, FEEDS[path.stem])
    random = {node.name for node in load_model(path).graph if has_trait(node, Trait.RANDOM)}
    wrong = [
        node
        for node in report.nodes
        if node.verdict != ("unchecked" if node.name in random else "pass")
    ]
    print(f"  nodes: {dict(Counter(node.verdict for node in report.nodes))}")
    for item in (*wrong[:10], *report.outputs, *report.notes):
        print(f"  {item}")
    return report.ok and not wrong


def trains(path: Path) -> bool:
    if path.stem == "detr":
        options, target = {"loss": path.with_name("giou.onnx")}, BOXES
    else:
        options, target = {"classes": 2}, np.array([0, 1])
    optimizer = ortgrad.AdamW(lr=RATES[path.stem])
    trainer = ortgrad.Trainer(path, optimizer=optimizer, **options)
    losses = [trainer.step(FEEDS[path.stem], target) for _ in range(STEPS)]
    print(f"  {len(trainer.trained)} parameters; loss:", *(f"{loss:.4f}" for loss in losses))
    return trainer.steps == STEPS and losses[-1] < 0.9 * losses[0]


def main(folder: Path, names: list[str]) -> int:
    failed = []
    for name in names or FEEDS:
        for check in (validates, trains) if name in RATES else (validates,):
            print(f"{name} {check.__name__}", flush=True)
            start = time.process_time()
            if not check(folder / f"{name}.onnx"):
                failed.append(f"{name} {check.__name__}")
            print(f"  {time.process_time() - start:.0f} s of CPU time", flush=True)
    for claim in failed:
        print(f"FAIL: it is not so that {claim}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
