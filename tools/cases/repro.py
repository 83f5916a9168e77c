"""Saves the first failure as a reproducer: a test case, and a trace of what was observed."""

import zipfile
from pathlib import Path

import numpy as np

from ortgrad.graphs.files.writing import staged
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array
from ortgrad.tools.cases.files import MODEL_FILE, check_replaceable, write_case
from ortgrad.tools.report import Evidence

TRACE_FILE = "trace.npz"


def check_repro(folder: Path) -> None:
    """Refuses a folder in which anything but the files of an earlier case would be replaced."""
    check_replaceable(folder)
    trace = folder / TRACE_FILE
    ours = (folder / MODEL_FILE).exists() or not trace.exists()
    require(ours, f"{trace}: ortgrad did not write it; move it, or choose another folder")


def write_repro(folder: Path, evidence: Evidence) -> None:
    write_case(folder, evidence.model, evidence.inputs, evidence.expected)
    # `np.savez` takes names as keywords, so it cannot store a tensor called "file".
    with staged(folder / TRACE_FILE) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in {**evidence.inputs, **evidence.observed}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _storable(array), allow_pickle=False)


def _storable(array: Array) -> Array:
    """Converts an array to a type that an .npy file can hold without pickling.

    NumPy's format has none of the types of ml_dtypes, and float32 holds them all exactly.
    """
    if array.dtype.type.__module__ == "ml_dtypes":
        return array.astype(np.float32)
    return array.astype(str) if array.dtype.hasobject else array
