"""Threads and memory stay inside what the process was given, and an old ORT is refused."""

import ctypes
import gc
import os
import re
import resource
import subprocess
import sys
import tomllib
import weakref
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import ortgrad
from ortgrad.graphs.runtime import arrays
from ortgrad.graphs.runtime.runner import session_options
from ortgrad.kernels import library
from ortgrad.opset.core import machine, memory
from support.models import parse
from support.training import linear, normal

MIB = 2**20
V2 = "30 20 0:26 {root} {at}/v2 rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = """31 20 0:27 {root} {at}/cpu rw - cgroup cgroup rw,cpu,cpuacct
32 20 0:28 {root} {at}/memory rw - cgroup cgroup rw,memory
33 20 0:29 {root} {at}/cpuset rw - cgroup cgroup rw,cpuset"""


@pytest.fixture
def made_up(tmp_path, monkeypatch):
    """Makes /proc/self and a cgroup tree, on a machine of 8 cores with 2 logical CPUs each."""

    def make(cgroup, mounts, files, root="/"):
        at = str(tmp_path / "sys fs").replace(" ", r"\040")
        texts = {"cgroup": cgroup, "mountinfo": mounts.format(root=root, at=at)}
        texts |= {f"sys fs/{name}": text for name, text in files.items()}
        texts |= {
            f"cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)
        }
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(machine, "PROCESS", tmp_path)
        monkeypatch.setattr(machine, "CPUS", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))

    return make


def native_limit(process):
    function = library.native_library()["ortgrad_memory_limit"]
    function.restype = ctypes.c_double
    return function(os.fsencode(process))


MEMORY_TREES = {
    "a job's limit binds its step": (
        ("0::/slurm/job:7/step", V2),
        {"v2/slurm/job:7/memory.max": 64 * MIB, "v2/slurm/job:7/step/memory.max": "max"},
    ),
    "the least on the path, and no sibling's": (
        ("0::/a/b", V2),
        {"v2/a/memory.max": 99 * MIB, "v2/a/b/memory.max": 64 * MIB, "v2/a/c/memory.max": MIB},
    ),
    "a container's own namespace": (("0::/", V2), {"v2/memory.max": 64 * MIB}),
    "version 1 beside an empty version 2": (
        ("5:cpu,cpuacct:/other\n4:memory:/a/b\n0::/", f"{V1}\n{V2}"),
        {
            "memory/memory.limit_in_bytes": 9223372036854771712,
            "memory/a/memory.limit_in_bytes": 64 * MIB,
            "memory/other/memory.limit_in_bytes": MIB,
        },
    ),
    "a mount of part of the tree": (
        ("4:memory:/docker/id/job", V1, "/docker/id"),
        {"memory/job/memory.limit_in_bytes": 64 * MIB, "memory/docker/memory.limit_in_bytes": MIB},
    ),
    "a hidden ancestor": (
        ("4:memory:/pod/id", V1, "/pod/id"),
        {"memory/memory.stat": f"cache 5\nhierarchical_memory_limit {64 * MIB}\ntotal_rss 7"},
    ),
}


@pytest.mark.parametrize("name", MEMORY_TREES)
def test_the_memory_limit_is_the_least_up_to_the_root(name, made_up, tmp_path):
    (cgroup, mounts, *root), files = MEMORY_TREES[name]
    made_up(cgroup, mounts, files, *root)
    assert memory.machine_memory() == native_limit(tmp_path) == 64 * MIB
    memory.require_memory("it", 64 * MIB)
    with pytest.raises(ortgrad.InputError, match="GiB of memory"):
        memory.require_memory("it", 64 * MIB + 1)


@pytest.mark.parametrize(
    ("cgroup", "root"), [("0::/ab", "/a"), ("0::/../a", "/"), ("", "/"), ("nonsense", "/")]
)
def test_the_limit_of_another_cgroup_does_not_count(cgroup, root, made_up, tmp_path):
    made_up(cgroup, V2, {"v2/memory.max": MIB, "a/memory.max": MIB}, root)
    assert memory.machine_memory() == native_limit(tmp_path) == native_limit(tmp_path / "absent")


def test_python_and_the_library_agree_on_this_machine():
    assert memory.machine_memory() == native_limit("/proc/self")


@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_a_ulimit_counts(kind):
    before, limit = resource.getrlimit(kind), memory.machine_memory() - MIB
    resource.setrlimit(kind, (limit, before[1]))
    try:
        found = memory.machine_memory(), native_limit("/proc/self")
    finally:
        resource.setrlimit(kind, before)
    assert found == (limit, limit)


@pytest.mark.parametrize(
    ("cgroup", "files", "threads", "cpus"),
    [
        ("0::/a/b", {"v2/a/b/cpu.max": "max 100000"}, 8, 16),
        ("0::/a/b", {"v2/a/cpu.max": "250000 100000", "v2/a/b/cpu.max": "400000 100000"}, 3, 3),
        ("0::/", {"v2/cpu.max": "1000 100000"}, 1, 1),
        ("0::/", {"v2/cpu.max": "600000 50000"}, 8, 12),
        ("2:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": 100, "cpu/cpu.cfs_period_us": 50}, 2, 2),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 50}, 8, 16),
    ],
)
def test_default_threads_fit_the_quota(cgroup, files, threads, cpus, made_up):
    made_up(cgroup, f"{V1}\n{V2}", files)
    own = onnxruntime.SessionOptions()
    ortgrad.register(own)
    for options in (own, session_options("cpu"), session_options(None)):
        assert options.intra_op_num_threads == threads
    assert machine.usable_cpus() == cpus


def test_default_threads_count_the_cores_in_the_mask(made_up, monkeypatch):
    made_up("0::/", V2, {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 8, 1, 2})
    assert (machine.default_threads(), machine.usable_cpus()) == (3, 4)


@pytest.mark.parametrize(
    ("masks", "files", "threads"),
    [
        ([range(16)] * 3, {}, 2),
        ([range(16)] * 9, {}, 1),
        ([range(4), range(4, 8)], {}, 4),
        ([range(4), range(8, 12), range(4, 8), range(4, 8)], {}, 2),
        ([range(16)] * 2, {"v2/cpu.max": "400000 100000"}, 2),
    ],
)
def test_processes_divide_the_cores_that_they_share(masks, files, threads, made_up, monkeypatch):
    made_up("0::/", V2, files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {*masks[0]})
    assert machine.shared_threads(masks) == threads


def test_a_chosen_number_of_threads_stays(made_up):
    made_up("0::/", V2, {"v2/cpu.max": "100000 100000"})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 5
    ortgrad.register(options)
    assert options.intra_op_num_threads == session_options("cpu", 5).intra_op_num_threads == 5


def test_no_thread_starts_under_a_mask_of_one_cpu():
    code = """
import os
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
import numpy as np, ortgrad
from support.training import linear
before = os.listdir("/proc/self/task")
held = ortgrad.InferenceSession(linear(), device="cpu"), ortgrad.Trainer(linear(), device="cpu")
ortgrad.ops.conv_fprop(*np.ones((2, 1, 1, 3), "f4"))
print(len(set(os.listdir("/proc/self/task")) - set(before)))
"""
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert result.stdout == "0\n", result.stderr


@pytest.mark.parametrize(
    "use",
    [
        ortgrad.InferenceSession,
        ortgrad.Trainer,
        ortgrad.validate,
        lambda _: ortgrad.register(onnxruntime.SessionOptions()),
        lambda _: ortgrad.ops.conv_fprop(*np.ones((2, 1, 7, 13), "f4")),
    ],
)
def test_an_old_ort_is_refused(use, monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.29.1")
    with pytest.raises(
        ortgrad.DeviceError, match=r"needs ONNX Runtime 1\.30 or newer, not 1\.29\.1"
    ):
        use(linear())


@pytest.mark.parametrize("entry", ["RegisterCustomOps", "CreateEpFactories"])
def test_the_library_refuses_an_old_ort(entry):
    """The stand-in for ORT has only its oldest function, CreateStatus."""
    pointer, messages = ctypes.c_void_p, []
    version = ctypes.create_string_buffer(b"1.29.1")

    def table(*functions):
        return (pointer * len(functions))(*(ctypes.cast(each, pointer) for each in functions))

    @ctypes.CFUNCTYPE(pointer, ctypes.c_int, ctypes.c_char_p)
    def create_status(_code, message):
        messages.append(message.decode())
        return 1

    api = table(create_status)
    get_api = ctypes.CFUNCTYPE(pointer, ctypes.c_uint32)(lambda _: ctypes.addressof(api))
    get_version = ctypes.CFUNCTYPE(pointer)(lambda: ctypes.addressof(version))
    assert library.native_library()[entry](None, table(get_api, get_version), None, None, 0, None)

    project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())
    (floor,) = re.findall(r"onnxruntime>=([\d.]+)", " ".join(project["project"]["dependencies"]))
    assert messages == [f"ortgrad needs ONNX Runtime {floor} or newer, not 1.29.1"]
    assert floor == "{}.{}".format(*library.OLDEST_ONNXRUNTIME)


def test_a_copied_feed_outlives_the_run_even_if_ort_does_not_hold_it(monkeypatch):
    copies, alive, native, run = (
        [],
        [],
        arrays.native_array,
        onnxruntime.InferenceSession.run_with_iobinding,
    )

    def tracked(array):
        copies.append(weakref.ref(copy := native(array).copy()))
        return copy

    def bind_without_holding(binding, name, value):
        binding.bind_input(name, "cpu", 0, value.element_type(), value.shape(), value.data_ptr())

    def checked_run(*arguments):
        gc.collect(0)
        alive.append(all(copy() is not None for copy in copies))
        return run(*arguments) if alive[-1] else None

    x, labels = normal(5, 4).T, np.arange(4) % 3
    expected = ortgrad.Trainer(linear()).step(x.copy(), labels)
    trainer = ortgrad.Trainer(linear())
    monkeypatch.setattr(arrays, "native_array", tracked)
    monkeypatch.setattr(onnxruntime.IOBinding, "bind_ortvalue_input", bind_without_holding)
    monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", checked_run)
    assert trainer.step(x, labels) == expected and copies and alive == [True]


@pytest.mark.parametrize("kind", ["float", "bfloat16"])
def test_an_output_that_is_an_input_has_memory_of_its_own(kind):
    text = f"""({kind}[N, 5] x) => (float[N, 3] y, {kind}[N, 5] x) {{
        c = Cast<to = 1>(x) y = Gemm(c, w) }}"""
    model = parse(text, w=normal(5, 3))
    session, trainer = ortgrad.InferenceSession(model), ortgrad.Trainer(model, output="y")
    for run in (lambda x: session.run(None, {"x": x}), trainer.evaluate):
        x = np.ones((4, 5), trainer.inputs[0].dtype)
        _, same = run(x)
        x[:] = 2
        assert (same == 1).all()
