"""Builds the runtime, and kernels for it, with the host's GCC."""

import functools
import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ortgrad.kernels.cuda.runtime import compiler
from simulator import cache

_FOLDER = Path(__file__).resolve().parent
_TWIN = _FOLDER / "include"

_COMMON = (
    *("-std=c++20", "-march=native", "-shared", "-fPIC", "-fno-plt", "-fvisibility=hidden"),
    *("-fno-strict-aliasing", "-fno-exceptions", "-fno-math-errno", "-fno-stack-protector"),
    "-Wl,-z,defs",
)
_RUNTIME = ("-O3", "-ffp-contract=off", "-Wno-psabi")
_KERNEL = (
    *("-O3", "-ffp-contract=fast", "-w"),
    # The hooks, without the libraries that usually define them.
    "-fsanitize=thread,bounds-strict,integer-divide-by-zero,shift-exponent",
    *("-fno-sanitize-recover=all", "--param=tsan-instrument-func-entry-exit=0", "-nodefaultlibs"),
    # A 128-bit copy must reach its hook whole.
    *("-fno-tree-sra", "-fno-ipa-sra"),
    # A hook's return address must lead to the line of its access.
    *("-g1", "-fno-optimize-sibling-calls", "-fno-crossjumping", "-fno-tree-tail-merge"),
    # A wider load of two Packs that were just stored would stall.
    *(["-mprefer-vector-width=128"] if platform.machine() == "x86_64" else []),
)


class CompileError(Exception):
    pass


@functools.cache
def gcc() -> tuple[tuple[str, ...], str]:
    """The command, and its macros, which tell its version and this CPU's features.

    Clang will not do: it splits a struct's copy, or calls memcpy, before it adds the hooks.
    """
    for name in (os.environ.get("CXX") or "c++", "g++"):
        command = tuple(shlex.split(name))
        macros = _run([*command, "-march=native", "-dM", "-E", "-xc++", "-"], "")
        if "__clang__" not in macros:
            return command, "\n".join(sorted(macros.splitlines()))
    raise CompileError("the simulator needs GCC; set CXX")


@functools.cache
def runtime_library() -> Path:
    return _library('#include "runtime.cc"\n', [_FOLDER / "runtime"], _RUNTIME, ["-ldl"])


def kernel_library(source: str, expression: str) -> Path:
    """`source` is compiled unchanged, but finds the twin of ptx.cuh first."""
    whole = (
        f'#include "builtins.h"\n{source}'
        f'#define SIMULATOR_KERNEL {expression}\n#include "entry.h"\n'
    )
    libraries = [str(runtime_library()), "-lm", "-lc", "-lgcc"]
    return _library(whole, [_TWIN, *compiler.INCLUDE_PATH], _KERNEL, libraries)


def source_lines(library: Path, offset: int) -> list[str]:
    """Where the code at an offset came from: the innermost line, then those that inlined it."""
    lines = _run(["addr2line", "--inlines", "-e", str(library), hex(offset)], "").splitlines()
    places = [Path(line.split(" (discriminator")[0]) for line in lines]
    return [place.name for place in places if place.parent != _TWIN]


def _library(
    source: str, include_path: Sequence[Path], flags: Sequence[str], libraries: Sequence[str]
) -> Path:
    command, macros = gcc()
    includes = [f"-I{folder}" for folder in include_path]
    arguments = [*command, *_COMMON, *flags, *includes, "-xc++", "-", "-xnone", *libraries]

    def build(path: Path) -> None:
        _run([*arguments, "-o", str(path)], source)

    return cache.built("so", source, include_path, (arguments, macros), build)


def _run(command: Sequence[str], text: str) -> str:
    # In a folder with no headers, because `#include "..."` on standard input looks there first.
    done = subprocess.run(command, input=text, capture_output=True, text=True, cwd=_FOLDER)
    if done.returncode:
        raise CompileError(done.stderr)
    return done.stdout
