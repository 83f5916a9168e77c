"""Fine-tunes pretrained ResNet-18 on Fashion-MNIST with `ortgrad train`.

    sudo apt install dataset-fashion-mnist
    scripts/setup examples && .venv/bin/python examples/fashion_mnist.py FOLDER [TRAIN FLAGS]

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (MIT licence).
The weights are timm/resnet18.a1_in1k (Ross Wightman, Apache 2.0), 47 MB from huggingface.co.
"""

import argparse
import gzip
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
from resnet18 import build_resnet18, load_weights

from ortgrad.tools.cli import main as ortgrad_command

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
CLASSES = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]
RECIPE = "--image-size 64 --normalize imagenet --steps 400 --batch-size 64 --lr 0.01"


def read_idx(path):
    """An array of bytes, behind its rank and its big-endian sizes."""
    data = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def write_npz(source, path):
    arrays = {"class_names": CLASSES}
    for part, prefix in (("train", "train"), ("test", "t10k")):
        arrays[f"x_{part}"] = read_idx(source / f"{prefix}-images-idx3-ubyte.gz")
        arrays[f"y_{part}"] = read_idx(source / f"{prefix}-labels-idx1-ubyte.gz")
    np.savez(path, **arrays)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="where to write the data and the models")
    parser.add_argument("--source", type=Path, default=DEBIAN_FOLDER, help="the four .gz files")
    arguments, flags = parser.parse_known_args()
    model, data, tuned = (
        arguments.folder / name for name in ("resnet18.onnx", "fashion.npz", "tuned.onnx")
    )
    try:
        arguments.folder.mkdir(parents=True, exist_ok=True)
        write_npz(arguments.source, data)
    except OSError as error:
        sys.exit(f"{error}. The data is in Debian's dataset-fashion-mnist; see also --source.")
    onnx.save(build_resnet18(load_weights()), model)

    words = ["train", str(model), "--data", str(data), "-o", str(tuned), *RECIPE.split(), *flags]
    print("$ ortgrad", shlex.join(words), flush=True)
    ortgrad_command(words, prog_name="ortgrad")


if __name__ == "__main__":
    main()
