"""Measures the share of a training step that is spent waiting for its batch.

ResNet-18 trains on a folder of JPEG files, first with each batch prepared on the training thread,
and then ahead, as `ortgrad train` does it. On a CPU the threads that prepare share the cores with
the step, so the whole step's time is shown too.
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import ortgrad
from ortgrad.tools.data.augment import Augmentation
from ortgrad.tools.data.examples import make_examples
from ortgrad.tools.data.labels import class_names
from ortgrad.tools.data.prefetch import prefetched
from ortgrad.tools.data.reader import Reader
from ortgrad.tools.data.record import Record
from ortgrad.tools.data.source import Choices
from ortgrad.tools.models.resnet import resnet18
from ortgrad.tools.train.display import Display

CLASSES, PICTURES, WARM_UP = 4, 256, 2
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
AUGMENTATIONS = [(), ("flip", "crop", "rotate", "color")]


def read_examples(trainer):
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for index in range(PICTURES):
            path = Path(folder, str(index % CLASSES), f"{index}.jpg")
            path.parent.mkdir(exist_ok=True)
            blotches = Image.fromarray(random.integers(0, 256, (30, 40, 3), np.uint8))
            blotches.resize((400, 300)).save(path)
        choices, output = Choices(normalize=IMAGENET), trainer.outputs[0].shape
        reader = Reader(trainer.inputs, output, Record(), choices, None, Display())
        source, _ = reader.read(Path(folder), None)
    return make_examples(source, class_names(source), reader.form, trainer.targets[0])


def measure(trainer, batches, steps):
    """Returns the mean seconds that a step waits, and that it takes with the wait."""
    times = []
    for _ in range(WARM_UP + steps):
        start = time.perf_counter()
        batch = next(batches)
        ready = time.perf_counter()
        trainer.step(*batch)
        times.append((ready - start, time.perf_counter() - start))
    return np.mean(times[WARM_UP:], axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    flags = parser.parse_args()
    model = resnet18(image=flags.size, classes=CLASSES)
    trainer = ortgrad.Trainer(model, device=flags.device, threads=flags.threads)
    examples = read_examples(trainer)

    print(f"{'augmentation':24}{'prepared':10}{'step, ms':>10}{'wait, ms':>10}{'share':>8}")
    for kinds in AUGMENTATIONS:

        def prepare(step, kinds=kinds):
            chosen = np.random.default_rng(step).integers(0, PICTURES, flags.batch)
            return examples.batch(chosen, trainer.inputs, Augmentation(kinds, 0, step))

        # The supply must outlast the timing, or the last steps would have the cores to themselves.
        steps = range(10**6)
        in_turn = contextlib.nullcontext(map(prepare, steps))
        for way, supply in (("in turn", in_turn), ("ahead", prefetched(prepare, steps))):
            with supply as batches:
                wait, step = measure(trainer, batches, flags.steps)
            figures = f"{step * 1e3:10.1f}{wait * 1e3:10.2f}{wait / step:8.1%}"
            print(f"{','.join(kinds) or 'none':24}{way:10}{figures}")


if __name__ == "__main__":
    main()
