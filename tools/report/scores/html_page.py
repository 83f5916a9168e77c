"""Renders the page of `ortgrad train` and `ortgrad evaluate`."""

from collections.abc import Mapping, Sequence

from ortgrad.tools.data.examples import Examples
from ortgrad.tools.report.page import page, table
from ortgrad.tools.report.scores import wording
from ortgrad.tools.report.scores.confusion import MOST_IN_TABLE, confusion_matrix
from ortgrad.tools.report.scores.gallery import gallery
from ortgrad.tools.text import count, markup
from ortgrad.tools.train.scoring.scores import ClassScores, Scores

_MOST_ROWS = 2000
_BADGES = {"TRAINED": "pass", "EVALUATED": "plain", "AT CHANCE": "fail", "DIVERGED": "fail"}


def scores_page(
    title: str,
    word: str,
    facts: Mapping[str, str],
    scores: Scores | None,
    examples: Examples,
    *,
    noun: str = "example",
    headline: str = "",
    curves: str = "",
) -> str:
    """Returns the page. `facts` are text, and `noun` is the word for one of the examples."""
    sections = {"Training": curves}
    if scores is not None:
        first = wording.phrase(scores, scores.headline)
        headline = headline or f"{first} on {count(scores.examples, noun)}"
        blind = {"chance": wording.blind_answer(scores.baseline)} if scores.baseline else {}
        facts = {"figures": wording.phrase(scores, *scores.figures), **blind, **facts}
        sections["Classes"] = _classes(scores)
        sections["Confusion matrix"] = confusion_matrix(scores)
        sections["The worst examples"] = gallery(scores, examples)
    entries = {label: markup(text) for label, text in facts.items()}
    return page(
        title, (word, _BADGES[word]), headline[:1].upper() + headline[1:], entries, sections
    )


def _classes(scores: Scores) -> str:
    """Lists the classes. Of many, the worst are listed and the others are folded away."""
    classes = wording.occurring(scores)
    if len(classes) <= MOST_IN_TABLE:
        return _table(scores, classes) if classes else ""
    classes.sort(key=lambda each: (each.f1, -each.actual))
    shown = MOST_IN_TABLE // 2
    rest = classes[shown:_MOST_ROWS]
    return (
        f'<p class="quiet">The worst {shown} of {len(classes):,}.</p>'
        f"{_table(scores, classes[:shown])}"
        f"<details><summary>The next {len(rest):,}</summary>{_table(scores, rest)}</details>"
    )


def _table(scores: Scores, classes: Sequence[ClassScores]) -> str:
    rows = (
        "<tr>" + "".join(f"<td>{markup(cell)}" for cell in wording.class_row(scores, each)) + "\n"
        for each in classes
    )
    return table("figures", wording.class_heading(scores), rows)
