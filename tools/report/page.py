"""Builds the frame and the tables of a page that needs no network and no script."""

from collections.abc import Iterable, Mapping, Sequence
from importlib import resources

import ortgrad
from ortgrad.tools.text import markup

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def page(
    title: str,
    badge: tuple[str, str],
    headline: str,
    facts: Mapping[str, str],
    sections: Mapping[str, str],
) -> str:
    """Returns a whole page, without the sections that are empty.

    `badge` is a word and its style: pass, fail or plain. The values of `facts` and `sections` are
    HTML, and the title and headline are text.
    """
    word, kind = badge
    entries = "".join(f"<dt>{label}<dd>{part}" for label, part in facts.items())
    body = "\n".join(f"<h2>{name}</h2>\n{part}" for name, part in sections.items() if part)
    style = resources.files("ortgrad.tools.report").joinpath("report.css").read_text("utf-8")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="ortgrad {ortgrad.__version__}">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{word}: {markup(title)}</title>
<style>{style}</style>
<body>
<p class="quiet">ortgrad {ortgrad.__version__} · {markup(title)}</p>
<h1><span class="{kind}">{word}</span> {markup(headline)}</h1>
<dl>{entries}</dl>
{body}
</body>
</html>
"""


def table(kind: str, heading: Sequence[str], rows: Iterable[str]) -> str:
    """Returns a table that scrolls sideways if it is too wide. The arguments are HTML."""
    titles = "".join(f"<th>{title}" for title in heading)
    return f'<div class="wide"><table class="{kind}"><tr>{titles}\n{"".join(rows)}</table></div>'
