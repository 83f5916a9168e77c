"""Arrays in the files that people have, and the ones that are made up."""

import io
import pickle
import zipfile

import numpy as np
import onnx_ir as ir
import pytest
from onnx import TensorProto, numpy_helper

from ortgrad import InputError
from ortgrad.tools.array_files import read_arrays
from ortgrad.tools.validate.feeds import complete_feeds
from support.data import BF16, F32, normal
from support.models import parse

pytestmark = pytest.mark.host_only

X = normal((2, 3))
MODEL = parse("(float[N, 3] x, float[3] w) => (float[N, 3] y) { y = Add(x, w) }", w=X[0])


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def pb(array, name=None):
    return numpy_helper.from_array(array, name).SerializeToString()


def zipped(name, data):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, data)
    return file.getvalue()


FORMS = {
    "a b.NPZ": lambda x: saved(np.savez, x=x),
    "packed.npz": lambda x: saved(np.savez_compressed, x=x),
    "unnamed.npz": lambda x: saved(np.savez, x),
    "a b.NPY": lambda x: saved(np.save, x),
    "named.PB": lambda x: pb(x, "x"),
    "input_0.pb": pb,
    "no extension": lambda x: saved(np.save, x),
}


@pytest.mark.parametrize("names", [["x"], []])
@pytest.mark.parametrize("dtype", [F32, BF16, np.float64])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_feeds_the_only_required_input(tmp_path, name, dtype, names):
    (tmp_path / name).write_bytes(FORMS[name](X.astype(dtype)))
    given = read_arrays(tmp_path / name, names)
    feeds, notes = complete_feeds(ir.from_proto(MODEL).graph, given, {}, 0)
    assert list(feeds) == ["x"] and feeds["x"].dtype == F32 and not notes
    assert np.array_equal(feeds["x"], X.astype(dtype).astype(F32))


@pytest.mark.parametrize("dtype", [">f4", ">f8", ">f2"])
def test_order_and_byte_order_become_native(tmp_path, dtype):
    array = np.asfortranarray(X.astype(dtype))
    np.save(tmp_path / "x.npy", array)
    graph = ir.from_proto(parse("(bfloat16[2, 3] x) => (y) { y = Identity(x) }")).graph
    (read,) = read_arrays(tmp_path / "x.npy").values()
    (fed,) = complete_feeds(graph, {"x": array}, {}, 0)[0].values()
    assert read.dtype.isnative and read.flags.c_contiguous and np.array_equal(read, array)
    assert fed.flags.c_contiguous and np.array_equal(fed, read.astype(BF16))


def test_among_several_inputs_an_unnamed_array_needs_its_files_name(tmp_path):
    np.save(tmp_path / "b.npy", X)
    assert list(read_arrays(tmp_path / "b.npy", ["a", "b"])) == ["b"]
    with pytest.raises(InputError, match=r"b\.npy: the array has no name.*\['a', 'c'\]"):
        read_arrays(tmp_path / "b.npy", ["a", "c"])


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def tensor(**fields):
    return TensorProto(data_type=TensorProto.FLOAT, **fields).SerializeToString()


HUGE = {"descr": "<f4", "fortran_order": False, "shape": (2**28, 2**28)}
BAD_FILES = [
    ("x.npz", b"", "is empty"),
    ("x.pb", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
    ("x.npz", saved(np.savez, x=X)[:-30], "truncated"),
    ("x.npz", saved(np.savez), "holds no arrays"),
    ("x.npz", zipped("x.npy", b"text"), "array 'x': it is truncated or damaged"),
    ("x.npy", saved(np.save, X)[:-1], "truncated"),
    ("x.npy", saved(np.lib.format.write_array_header_1_0, HUGE), "too large|truncated"),
    ("x.NPZ", b"1,2,3\n", r"not an \.npz file"),
    ("x.csv", b"1,2,3\n", r"not an \.npz, \.npy or \.pb"),
    ("x.pb", pb(X)[:-1], "truncated"),
    ("x.pb", tensor(dims=[2, 3]), "does not fit its shape"),
    ("x.pb", tensor(dims=[-1], float_data=[1]), "negative"),
    ("x.pb", tensor(data_location=TensorProto.EXTERNAL), "in another file"),
    ("x.pb", MODEL.SerializeToString(), "an ONNX model, not a tensor"),
    ("x.npy", pickle.dumps(Trap()), "a pickle"),
    ("x.npy", saved(np.save, np.array([Trap()])), "pickled objects"),
    ("x.npz", saved(np.savez, x=np.array([Trap()])), "array 'x': .*pickled objects"),
    ("x.pt", zipped("x/data.pkl", pickle.dumps(Trap())), "holds 'x/data.pkl'"),
]


@pytest.mark.parametrize(("name", "data", "cause"), BAD_FILES, ids=[row[2] for row in BAD_FILES])
def test_a_bad_file_is_one_line_with_its_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError) as caught:
        read_arrays(tmp_path / name, ["x"])
    subject, _, message = str(caught.value).partition(": ")
    assert subject == str(tmp_path / name) and "\n" not in message
    assert caught.match(f": .*(?:{cause})")


@pytest.mark.parametrize("name", ["packed.npz", "a b.NPY", "named.PB"])
def test_a_file_cut_anywhere_is_refused(tmp_path, name):
    data = FORMS[name](X)
    for length in range(len(data)):
        (tmp_path / name).write_bytes(data[:length])
        with pytest.raises(InputError):
            read_arrays(tmp_path / name, ["x"])


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    for path, cause in ((tmp_path / "x.npz", "No such file"), (tmp_path, "directory")):
        with pytest.raises(InputError, match=cause):
            read_arrays(path)


def test_the_note_says_what_was_chosen_for_dynamic_axes():
    text = "(float[N, 3, ?] a, float[N, W] b, float[4] c) => (y) { y = Identity(a) }"
    _, notes = complete_feeds(ir.from_proto(parse(text)).graph, {}, {"b": [5, 6]}, 7)
    assert notes == [
        "input 'a' is random, of shape [5, 3, 32], from seed 7; "
        "its dynamic axes were set to N = 5, axis 2 = 32",
        "input 'b' is random, of shape [5, 6], from seed 7",
        "input 'c' is random, of shape [4], from seed 7",
    ]


def test_an_npz_is_read_as_far_as_its_checksum(tmp_path):
    """NumPy stops where the shape says, so by itself it would not notice that the shape changed."""
    np.savez(tmp_path / "x.npz", x=np.zeros(9000, np.float32))
    data = (tmp_path / "x.npz").read_bytes()
    (tmp_path / "x.npz").write_bytes(data.replace(b"(9000,)", b"(1000,)"))
    with pytest.raises(InputError, match="damaged"):
        read_arrays(tmp_path / "x.npz")


@pytest.mark.parametrize("placeholder", ["?", "", "-1"])
def test_a_placeholder_does_not_tie_the_height_to_the_batch(placeholder):
    shape = ir.Shape([placeholder, 3, placeholder, placeholder])
    graph = ir.Graph([ir.val(name, ir.DataType.FLOAT, shape) for name in "xy"], [], nodes=[])
    feeds, notes = complete_feeds(graph, {}, {}, 0)
    assert feeds["x"].shape == feeds["y"].shape == (2, 3, 32, 32)
    assert notes[0].endswith("axis 0 = 2, axis 2 = 32, axis 3 = 32")
    feeds, _ = complete_feeds(graph, {"x": np.zeros((5, 3, 7, 9))}, {}, 0)
    assert feeds["y"].shape == (5, 3, 7, 9)
