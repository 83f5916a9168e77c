"""Trains a U-Net from scratch to denoise photographs, and tries it on one that it has not seen.

    scripts/setup examples && .venv/bin/python examples/denoise.py FOLDER

The photographs come with scikit-image. For training: Eileen Collins (NASA, public domain), a cup of
coffee (Rachel Michetti, CC0), a rocket (SpaceX, public domain) and stained tissue (Center for
Microscopy And Molecular Imaging, no known restrictions). For the test: Chelsea the cat (Stefan van
der Walt, CC0).
"""

import argparse
import math
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image
from rich.progress import track
from unet import build_unet

import ortgrad

NOISE = 25 / 255
PATCH, BATCH, PEAK_RATE = 40, 16, 4e-3
SHOWN = np.s_[60:260, 110:350]  # The cat's face.


def with_noise(pictures, random):
    return np.clip(pictures + NOISE * random.standard_normal(pictures.shape, np.float32), 0, 1)


def patch(photos, random):
    """From anywhere, and turned. Shuffled colours make up for having so few photographs."""
    photo = photos[random.integers(len(photos))]
    top, left = (random.integers(side - PATCH + 1) for side in photo.shape[1:])
    piece = photo[random.permutation(3), top : top + PATCH, left : left + PATCH]
    return np.rot90(piece, random.integers(4), (1, 2))


def train(photos, steps, random, **options):
    trainer = ortgrad.Trainer(build_unet(random), loss="mse", **options)
    for step in track(range(steps), "Training", transient=True):
        trainer.lr = PEAK_RATE * min((step + 1) / (0.1 * steps), (1 - step / steps) / 0.9)
        clean = np.stack([patch(photos, random) for _ in range(BATCH)])
        trainer.step(with_noise(clean, random), clean)
    return trainer


def psnr(picture, truth):
    return -10 * math.log10(np.mean(np.square(picture - truth), dtype=np.float64))


def planes(photo):
    height, width = (side - side % 4 for side in photo.shape[:2])
    return photo[:height, :width].transpose(2, 0, 1).astype(np.float32) / 255


def main():
    from skimage import data, filters

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where to write the model and the picture")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--precision", choices=("fp32", "bf16", "fp16"))
    parser.add_argument("--threads", type=int)
    options = vars(parser.parse_args())
    folder, random = options.pop("folder"), np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)

    photos = (data.astronaut(), data.coffee(), data.rocket(), data.immunohistochemistry())
    train(list(map(planes, photos)), random=random, **options).export(folder / "denoise.onnx")

    truth = planes(data.chelsea())
    noisy = with_noise(truth, random)
    session = onnxruntime.InferenceSession(folder / "denoise.onnx")  # Stock, without ortgrad.
    cleaned = session.run(None, {"x": noisy[None]})[0][0].clip(0, 1)
    blurs = (filters.gaussian(noisy, tenths / 10, channel_axis=0) for tenths in range(5, 25))
    print(f"noisy               {psnr(noisy, truth):.1f} dB")
    print(f"best Gaussian blur  {max(psnr(blur, truth) for blur in blurs):.1f} dB")
    print(f"U-Net               {psnr(cleaned, truth):.1f} dB")

    strip = np.hstack([picture.transpose(1, 2, 0)[SHOWN] for picture in (noisy, cleaned, truth)])
    picture = Image.fromarray(np.rint(strip * 255).astype(np.uint8))
    picture.save(folder / "denoise.jpg", quality=92, subsampling=0)
    print(f"Wrote denoise.onnx and denoise.jpg in {folder}.")


if __name__ == "__main__":
    main()
