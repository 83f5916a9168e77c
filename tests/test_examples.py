"""The training examples, in small, in a process that cannot import PyTorch."""

import subprocess
import sys
from pathlib import Path

SCRIPT = """
import gzip, sys
sys.modules["torch"] = None
import numpy as np, denoise, fashion_mnist, segment
from pathlib import Path
from support.models import narrow_resnet_weights

folder, random = Path(sys.argv[1]), np.random.default_rng(0)
for prefix in ("train", "t10k"):
    for kind, shape in (("images-idx3", (8, 28, 28)), ("labels-idx1", (8,))):
        header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
        data = header + random.integers(0, 256 if shape[1:] else 10, shape, np.uint8).tobytes()
        (folder / f"{prefix}-{kind}-ubyte.gz").write_bytes(gzip.compress(data))

denoise.PATCH, denoise.BATCH = 8, 8
ramp = np.linspace(0.2, 0.8, 3 * 32 * 32, dtype=np.float32).reshape(3, 32, 32)
noisy = denoise.with_noise(ramp, random)
cleaned = denoise.train([ramp], 60, random, threads=1).predict(noisy[None])[0]
assert denoise.psnr(cleaned, ramp) > denoise.psnr(noisy, ramp) + 3

flags = ["--source", str(folder), "--steps", "1", "--threads", "1"]
segment.SCENES, segment.SIDE, segment.RECIPE = {"train": 4, "val": 2}, 32, "--augment flip"
sys.argv[1:] = [str(folder / "seg"), *flags]
segment.main()

fashion_mnist.load_weights = narrow_resnet_weights
sys.argv[1:] = [str(folder), *flags]
fashion_mnist.main()
"""


def test_all_train_without_pytorch(tmp_path):
    tests = Path(__file__).parent
    start = f"import sys; sys.path += {[str(tests), str(tests.parent / 'examples')]}\n"
    command = [sys.executable, "-c", start + SCRIPT, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "validation accuracy" in result.stdout and (tmp_path / "tuned.onnx").is_file()
    assert "validation mean IoU" in result.stdout and (tmp_path / "seg/segment.png").is_file()
