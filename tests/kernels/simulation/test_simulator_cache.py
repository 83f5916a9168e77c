"""A stale build would let the tests pass on kernels that are no longer shipped."""

import concurrent.futures
import time

import pytest

from simulator import cache


@pytest.fixture
def builds():
    return []


@pytest.fixture
def built(tmp_path, monkeypatch, builds):
    monkeypatch.setattr(cache, "FOLDER", tmp_path / "cache")
    (tmp_path / "kernel.cu").write_text("#include <header.cuh>\n")
    (tmp_path / "header.cuh").write_text("first")

    def built(settings="-O1", meanwhile=lambda: None):
        def build(path):
            builds.append(path)
            path.write_text((tmp_path / "header.cuh").read_text())
            meanwhile()

        return cache.built(
            "text", '#include "kernel.cu"\n', [tmp_path], settings, build
        ).read_text()

    return built


def test_only_a_change_to_the_inputs_rebuilds(built, builds, tmp_path):
    built()
    (tmp_path / "other.cu").write_text("not included")
    assert (built(), len(builds)) == ("first", 1)
    (tmp_path / "header.cuh").write_text("second")
    assert (built(), len(builds)) == ("second", 2)
    assert (built("-O2"), len(builds)) == ("second", 3)


def test_an_edit_during_a_build_is_not_missed(built, tmp_path):
    assert built(meanwhile=lambda: (tmp_path / "header.cuh").write_text("second")) == "second"


def test_concurrent_callers_share_one_build(built, builds):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(built, meanwhile=lambda: time.sleep(0.1)) for _ in range(4)]
    assert ([call.result() for call in calls], len(builds)) == (["first"] * 4, 1)
