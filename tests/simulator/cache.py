"""Built files, kept under build/simulator by the hash of all that went into them."""

import fcntl
import hashlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / "build" / "simulator"

_INCLUDE = re.compile(r'^#include ["<](.+)[">]', re.MULTILINE)
_COMMENT_LINE = re.compile(r"^//.*", re.MULTILINE)


def built(
    name: str,
    source: str,
    include_path: Sequence[Path],
    settings: object,
    build: Callable[[Path], None],
) -> Path:
    """The file that `build` writes from `source`. Processes that want the same one take turns."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    while True:
        digest = _digest(source, include_path, settings)
        path = FOLDER / f"{digest}.{name}"
        if path.exists():
            return path
        with (FOLDER / f"{digest[:2]}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                unfinished = path.with_suffix(".unfinished")
                build(unfinished)
                if digest == _digest(source, include_path, settings):  # Not edited meanwhile.
                    unfinished.replace(path)


def _digest(source: str, include_path: Sequence[Path], settings: object) -> str:
    """Covers only the files that are included, so an edit to one kernel rebuilds no other."""
    texts: dict[Path, str] = {}

    def follow(text: str, folders: Sequence[Path]) -> None:
        for name in _INCLUDE.findall(text):
            for path in ((folder / name).resolve() for folder in (*folders, *include_path)):
                if path not in texts and path.is_file():
                    texts[path] = path.read_text()
                    follow(texts[path], [path.parent])

    follow(source, [])
    everything = repr((_COMMENT_LINE.sub("", source), list(texts.values()), settings))
    return hashlib.sha256(everything.encode()).hexdigest()[:24]
