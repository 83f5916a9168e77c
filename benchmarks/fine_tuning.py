"""Measures how good a model `ortgrad train` makes of a pretrained file, with no flag but the size.

    python benchmarks/fine_tuning.py DATA.npz MODEL.onnx... [--seeds 3] [FLAG OF TRAIN...]

DATA.npz holds uint8 pictures and their labels as x_train, y_train, x_test and y_test. The first 60
training pictures of each class go into folders, and stock ORT scores the written model on the first
1,000 test pictures.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

SIZE, EACH_CLASS, TESTS = 64, 60, 1000


def write_folders(folder, pictures, labels):
    for label in np.unique(labels):
        (folder / f"{label:03}").mkdir(parents=True)
        for index in np.flatnonzero(labels == label)[:EACH_CLASS]:
            Image.fromarray(pictures[index]).save(folder / f"{label:03}" / f"{index}.png")


def accuracy(model, pictures, labels):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, right = onnxruntime.InferenceSession(model, options), 0
    for picture, label in zip(pictures[:TESTS], labels, strict=False):
        resized = Image.fromarray(picture).convert("RGB").resize((SIZE, SIZE), Image.BILINEAR)
        x = np.asarray(resized, np.float32).transpose(2, 0, 1)[None] / 255
        right += session.run(None, {session.get_inputs()[0].name: x})[0].argmax() == label
    return right / len(pictures[:TESTS])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name, np.load(options.data) as data:
        folder, test = Path(name), (data["x_test"], data["y_test"])
        write_folders(folder / "pictures", data["x_train"], data["y_train"])
        for model in options.models:
            scores = []
            for seed in range(options.seeds):
                tuned = folder / "tuned.onnx"
                given = [model, "--data", folder / "pictures", "-o", tuned, "--image-size", SIZE]
                command = [sys.executable, "-m", "ortgrad", "train", *given, "--seed", seed, *flags]
                result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
                if result.returncode:
                    sys.exit(result.stderr)
                scores.append(accuracy(tuned, *test))
                tuned.with_suffix(".ckpt").unlink()
            each = " ".join(f"{score:.1%}" for score in scores)
            print(f"{model.name}: mean {np.mean(scores):.1%} of {each}", flush=True)


if __name__ == "__main__":
    main()
