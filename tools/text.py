"""Makes a user's text safe to show: one line, of bounded length, inert in a shell or a page."""

import html
import os
import shlex
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """Escapes control characters, so that the text is one line that a terminal cannot act on."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def clip(text: str, width: int) -> str:
    """Shortens text to `width`. The middle goes, since exporters' names differ at both ends."""
    text = printable(text)
    if len(text) <= width:
        return text
    kept = width - len("...")
    return f"{text[: kept - kept // 2]}...{text[len(text) - kept // 2 :]}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(items: Sequence[str], most: int) -> str:
    """Lists the first `most` items, and counts the rest."""
    listed = ", ".join(items[:most])
    return listed if len(items) <= most else f"{listed} and {len(items) - most:,} more"


def mismatch(got: float, expected: float, bound: float, index: Sequence[int] | None = None) -> str:
    """Says how an element differs from its reference, as the rest of a sentence."""
    place = "" if index is None else f" at {list(index)}"
    return f"is {got:.9g}{place}, not {expected:.9g} ± {bound:.2g}"


def shell_line(words: Iterable[str]) -> str:
    """Joins words into a command that can be pasted into a shell."""
    return " ".join(map(_quote, words))


def _quote(word: str) -> str:
    """Quotes a word for the shell, in the form $'...' if it has unprintable characters."""
    if word.isprintable():
        return shlex.quote(word)
    plain = set(range(ord(" "), ord("~") + 1)) - set(b"'\\!")
    spelled = (chr(byte) if byte in plain else f"\\{byte:03o}" for byte in os.fsencode(word))
    return f"$'{''.join(spelled)}'"


def markup(text: str) -> str:
    """Escapes text for HTML."""
    return html.escape(printable(text))
