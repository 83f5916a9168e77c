"""Trains a U-Net on folders of images and masks with `ortgrad train`, and draws what it finds.

    sudo apt install dataset-fashion-mnist
    .venv/bin/python examples/segment.py FOLDER [TRAIN FLAGS]

The scenes are composed here: garments in random colours, strewn over a blotchy background. The
garments are from Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research
(MIT licence). The validation scenes use only its test pictures.
"""

import argparse
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
from fashion_mnist import DEBIAN_FOLDER, read_idx
from PIL import Image
from unet import build_unet

from ortgrad.tools.cli import main as ortgrad_command

PALETTE = {
    "background": (0, 0, 0),
    "top": (230, 159, 0),
    "trousers": (86, 180, 233),
    "dress": (204, 121, 167),
    "shoe": (0, 158, 115),
    "bag": (240, 228, 66),
}
CLASS_OF_LABEL = np.array([1, 2, 1, 3, 1, 4, 1, 4, 5, 4], np.uint8)
SCENES = {"train": 2400, "val": 300}
SIDE, GARMENTS, SHOWN, ZOOM = 64, 3, 8, 2
FAINTEST = 16  # A darker pixel of a garment's picture is its background.
RECIPE = "--augment flip,color --loss dice_cross_entropy --epochs 5 --batch-size 16 --lr 0.01"


def compose(garments, classes, random):
    """Returns a scene and its mask. Each class is equally likely, and later garments lie on top."""
    blotches = Image.fromarray(random.integers(20, 160, (5, 5, 3), np.uint8))
    scene = np.array(blotches.resize((SIDE, SIDE)), np.float32)
    mask = np.zeros((SIDE, SIDE), np.uint8)
    for number in random.choice(np.unique(classes), GARMENTS):
        garment = garments[random.choice(np.flatnonzero(classes == number))]
        top, left = random.integers(0, SIDE - len(garment) + 1, 2)
        place, inside = np.s_[top : top + 28, left : left + 28], garment >= FAINTEST
        scene[place][inside] = 40 + garment[inside, None] * random.uniform(0.3, 0.85, 3)
        mask[place][inside] = number
    scene += random.normal(0, 4, scene.shape)
    mask = Image.fromarray(mask)
    mask.putpalette(np.uint8(list(PALETTE.values())).tobytes())
    return Image.fromarray(scene.clip(0, 255).astype(np.uint8)), mask


def write_scenes(source, folder, random):
    for part, prefix in (("train", "train"), ("val", "t10k")):
        garments = read_idx(source / f"{prefix}-images-idx3-ubyte.gz")
        classes = CLASS_OF_LABEL[read_idx(source / f"{prefix}-labels-idx1-ubyte.gz")]
        for kind in ("images", "masks"):
            (folder / part / kind).mkdir(parents=True, exist_ok=True)
        for index in range(SCENES[part]):
            scene, mask = compose(garments, classes, random)
            scene.save(folder / part / "images" / f"{index:04}.jpg", quality=92)
            mask.save(folder / part / "masks" / f"{index:04}.png")
    (folder / "classes.txt").write_text("\n".join(PALETTE) + "\n")


def run(*words):
    words = list(map(str, words))
    print("$ ortgrad", shlex.join(words), flush=True)
    try:
        ortgrad_command(words, prog_name="ortgrad")
    except SystemExit as end:
        if end.code:
            raise


def draw(rows, path):
    """Lays out rows of picture files, with white between them."""
    tiles = [[np.asarray(Image.open(file).convert("RGB")) for file in row] for row in rows]
    framed = np.pad(tiles, [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=255)
    sheet = np.vstack([np.hstack(list(row)) for row in framed])
    Image.fromarray(sheet.repeat(ZOOM, 0).repeat(ZOOM, 1)).save(path, optimize=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="where to write the data and the results")
    parser.add_argument("--source", type=Path, default=DEBIAN_FOLDER, help="the four .gz files")
    arguments, flags = parser.parse_known_args()
    scenes, model, tuned, found, picture = (
        arguments.folder / name
        for name in ("scenes", "unet.onnx", "tuned.onnx", "found", "segment.png")
    )
    truth, random = scenes / "val" / "masks", np.random.default_rng(0)
    try:
        write_scenes(arguments.source, scenes, random)
    except OSError as error:
        sys.exit(f"{error}. The data is in Debian's dataset-fashion-mnist; see also --source.")
    onnx.save(build_unet(random, len(PALETTE)), model)

    run("train", model, "--data", scenes, "-o", tuned, *RECIPE.split(), *flags)
    shown = sorted((scenes / "val" / "images").iterdir())[:SHOWN]
    masks = [[place / f"{path.stem}.png" for path in shown] for place in (truth, found)]
    for path in masks[1]:
        path.unlink(missing_ok=True)  # An earlier run's masks, which `predict` would not replace.
    run("predict", tuned, *shown, "-o", found)
    draw([shown, *masks], picture)
    print(f"Wrote {picture}.")


if __name__ == "__main__":
    main()
