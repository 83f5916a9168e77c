"""A damaged string or file is read as something valid, or refused with its name."""

import io
import json
import struct
import warnings
import zlib

import numpy as np
import onnx
import pytest

import ortgrad
from fuzz.damage import INTEGERS, damaged_bytes, damaged_json
from ortgrad.opset.problems.strings import format_problem, parse_problem
from ortgrad.tools.array_files import read_named
from support.data import BF16, normal
from support.models import parse

PROBLEMS = [
    "wgrad:bf16:nhwc:x=1x23x56x98:w=128x3x3x98:stride=3:pad=4x5:split_k=2",
    "fprop:fp16:x=1x2x5x6:w=4x1x2x2:dilation=2:group=2:pad=same_upper:wtype=fp32:bias:math=strict",
    "dgrad:fp32:x=1x2x7:w=3x2x2:mode=convolution:data=ones",
    "nearest:fp32:x=2x3x50:scales=1x0.7x2.6:coord=align_corners:round=ceil",
    "nearest_grad:fp16:x=2x3:y=2x7",
    "batch_norm:bf16:nhwc:x=2x5x3:training:epsilon=1e-06:momentum=0.25",
    "batch_norm_grad:fp32:x=4x3",
]
WORDS = [*(word.encode() for word in ("x", ":", "=", "nan", "1e999", "٣", "²", " ", "9" * 5000))]
FEED = {"x": normal((2, 2, 4, 4))}
LABELS = np.array([0, 2])
_PREAMBLE = struct.Struct("<8sIQQ")


def small_model():
    return parse(
        """(float[N, 2, 4, 4] x) => (float[N, 3] y) {
            c = Conv<strides = [1, 1], pads = [1, 1, 1, 1]>(x, w)
            n = BatchNormalization(c, scale, shift, mean, var)
            r = Relu(n)
            p = GlobalAveragePool(r)
            y = Flatten(p)
        }""",
        w=normal((3, 2, 3, 3)),
        **{
            name: normal([3], seed=i) ** 2
            for i, name in enumerate(["scale", "shift", "mean", "var"])
        },
    )


def test_a_damaged_problem_string(fuzz):
    def attempt(random):
        fields = random.choice(PROBLEMS).split(":")
        place = random.randrange(len(fields))
        other = random.choice(random.choice(PROBLEMS).split(":"))
        sizes = "x".join(str(random.choice(INTEGERS)) for _ in range(random.randint(1, 4)))
        garbled = damaged_bytes(random, fields[place].encode(), WORDS).decode(errors="replace")
        fields[place] = random.choice([other, f"{fields[place].split('=')[0]}={sizes}", garbled])
        try:
            problem = parse_problem(":".join(fields))
        except ortgrad.InputError as error:
            assert str(error).startswith("problem ")
            return "refused"
        outputs = problem.operator.infer(problem.attributes, problem.inputs)
        assert all(isinstance(size, int) and size >= 0 for size in outputs[0].shape)
        shapes = [known.shape for known in (*problem.inputs, *outputs) if known]
        if all(np.prod(np.array(shape, float) + 1) < 2**16 for shape in shapes):
            text = format_problem(problem.operator, problem.attributes, problem.make_inputs())
            again = parse_problem(text)
            assert again.operator.infer(again.attributes, again.inputs) == outputs
        return "read"

    assert set(fuzz(attempt, 1)) == {"read", "refused"}


def _saved(write, *arrays, **named):
    write(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


@pytest.mark.filterwarnings("ignore")  # NumPy evaluates a header, and Python warns of its syntax.
def test_a_damaged_feed_file(fuzz, tmp_path):
    x = normal((2, 3))
    files = {
        "plain.npz": _saved(np.savez, x=x, y=x.astype(BF16)),
        "packed.npz": _saved(np.savez_compressed, x=x),
        "x.npy": _saved(np.save, x),
        "x.pb": onnx.numpy_helper.from_array(x, "x").SerializeToString(),
    }

    def attempt(random):
        path = tmp_path / random.choice(list(files))
        path.write_bytes(damaged_bytes(random, files[path.name], WORDS))
        try:
            arrays = read_named(path)
        except ortgrad.InputError as error:
            assert str(error).startswith(f"{path}: ") and "\n" not in str(error)
            return "refused"
        assert all(isinstance(array, np.ndarray) for array in arrays.values())
        if path.suffix == ".npz" and "x" in arrays:  # Only that format has checksums.
            assert np.array_equal(arrays["x"], x)
        return "read"

    assert set(fuzz(attempt, 1)) == {"read", "refused"}


def test_a_damaged_model(fuzz, tmp_path):
    path = tmp_path / "model.onnx"
    originals = [small_model(), ortgrad.convert(small_model(), precision="bf16")]

    def attempt(random):
        data = bytearray(random.choice(originals).SerializeToString())
        data[random.randrange(len(data))] = random.choice([0, 1, 2, 7, 127, random.randrange(256)])
        path.write_bytes(data)
        try:
            with warnings.catch_warnings(action="ignore"):
                ortgrad.InferenceSession(path, threads=1).run(None, FEED)
        except ortgrad.InputError:
            return "refused"
        return "ran"

    assert set(fuzz(attempt, 0.05)) == {"ran", "refused"}


def _with_header(data, change):
    """A checkpoint with another header and a valid checksum, as a faulty writer would leave it."""
    magic, version, length, size = _PREAMBLE.unpack_from(data)
    end = _PREAMBLE.size + size
    header = json.dumps(change(json.loads(data[_PREAMBLE.size : end]))).encode()
    preamble = _PREAMBLE.pack(magic, version, length - size + len(header), len(header))
    body = preamble + header + data[end:-4]
    return body + zlib.crc32(body).to_bytes(4, "little")


@pytest.mark.filterwarnings("ignore::ortgrad.TrainingWarning")
@pytest.mark.parametrize("resealed", [False, True])
def test_a_damaged_checkpoint(resealed, fuzz, tmp_path):
    path = tmp_path / "run.ckpt"
    trainer = ortgrad.Trainer(small_model(), threads=1)
    trainer.step(FEED, LABELS)
    trainer.save(path)
    whole = path.read_bytes()

    def attempt(random):
        if resealed:
            data = _with_header(whole, lambda header: damaged_json(random, header))
        else:
            data = damaged_bytes(random, whole)
        path.write_bytes(data)
        try:
            loaded = ortgrad.Trainer.load(path, threads=1)
        except ortgrad.InputError as error:
            assert str(error).startswith(f"{path}: ")
            return "refused"
        assert resealed or data == whole
        loaded.step(FEED, LABELS)
        return "resumed"

    outcomes = fuzz(attempt, 0.05 if resealed else 1)
    assert outcomes["refused"] and (outcomes["resumed"] or not resealed)
