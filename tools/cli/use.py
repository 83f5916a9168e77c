"""Defines `ortgrad predict` and `ortgrad evaluate`. Heavy imports wait until they run."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ortgrad.opset.core.errors import require
from ortgrad.tools.cli import flags
from ortgrad.tools.cli.guards import check_files
from ortgrad.tools.console import say
from ortgrad.tools.text import count, some

_SHARED = (
    flags.image_size,
    flags.normalize,
    click.option(
        "--class-names",
        type=flags.PATH,
        metavar="FILE",
        help="A text file with a line for each of the model's classes.",
    ),
    click.option(
        "--kind",
        type=click.Choice(("classes", "labels", "values")),
        help="Whether one class applies, any number of labels, or the output is a regression.",
    ),
    click.option("--model-output", metavar="NAME", help="The output to use, if there are several."),
    click.option(
        "--batch-size", type=click.IntRange(min=1), help="By default 16, unless the model fixes it."
    ),
    flags.device,
    flags.threads,
)


def _shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    for flag in reversed(_SHARED):
        command = flag(command)
    return command


@click.command()
@click.argument("model", type=flags.PATH)
@click.argument("paths", metavar="FILE_OR_FOLDER...", type=flags.PATH, nargs=-1, required=True)
@click.option("--json", type=flags.PATH, metavar="FILE", help="Write the predictions as JSON.")
@click.option(
    "-o",
    "--output",
    type=flags.PATH,
    metavar="FOLDER",
    help="Where masks go. By default a new folder, named predicted.",
)
@_shared_flags
def predict(paths: tuple[Path, ...], json: Path | None, output: Path | None, **given: Any) -> None:
    """Name the class of each picture, or write its mask.

    Pictures are prepared as they were in training. One .npz or .npy file may stand in their place.
    """
    from ortgrad.graphs.files.writing import write_text
    from ortgrad.tools.data.folders.listing import walk
    from ortgrad.tools.report.scores.documents import document
    from ortgrad.tools.train.display import Display
    from ortgrad.tools.train.inference.mask_folder import MaskFolder
    from ortgrad.tools.train.inference.opening import OpenModel, Use
    from ortgrad.tools.train.inference.predict import predictions

    use, display = Use(**given), Display()
    read = [("--class-names", use.class_names), *(("FILE_OR_FOLDER", path) for path in paths)]
    check_files([("--json", json)], use.model, read)
    for path in paths:
        require(os.path.exists(path), f"{path}: there is no such file or folder")  # noqa: PTH110
    files = list(dict.fromkeys(file for path in paths for file in walk(path)))
    require(bool(files), f"{some(list(map(str, paths)), 3)}: there is no picture")
    with display.showing_warnings():
        opened = OpenModel(use, display)
        readout = opened.readout
        if not (opened.kind_is_known or readout.names or readout.meaning.activation):
            taken = f"Output {readout.meaning.name!r} is taken for the logits of unnamed classes"
            display.note(f"{taken}; --class-names names them, and --kind reads it otherwise.")
        folder = MaskFolder(output, files, opened.reader.recorded.masks, json)
        answers = []
        for answer in predictions(opened, files, folder):
            display.result(f"{answer.subject}: {answer.text}")
            answers.append(answer)
    require(bool(answers), f"{some(list(map(str, paths)), 3)}: there is no picture to read")
    if json is not None:
        fields = {"model": str(use.model), "predictions": [each.to_json() for each in answers]}
        write_text(json, document(fields))
    if folder.written:
        display.note(f"Wrote {count(folder.written, 'file')} in {folder.path}.")
    elif output is not None:
        display.warn(f"the model gives no masks, so {output} was not made")
    answered = {answer.subject.file for answer in answers}
    missed = [str(path) for path in paths if not path.is_dir() and path not in answered]
    require(not missed, f"there is no prediction for {some(missed, 3)}")


@click.command()
@click.argument("model", type=flags.PATH)
@click.option("--data", type=flags.PATH, required=True, help="An .npz file, or a folder.")
@click.option("--json", type=flags.PATH, metavar="FILE", help="Write the figures as JSON.")
@click.option("--html", type=flags.PATH, metavar="FILE", help="Write them as a web page.")
@click.option(
    "--ignore-index",
    type=int,
    help="The label that counts for nothing. By default, as in training.",
)
@_shared_flags
def evaluate(data: Path, json: Path | None, html: Path | None, **given: Any) -> None:
    """Score MODEL on labelled data, with figures for each class.

    The data is as for `ortgrad train`. If it has a validation or test part, only that is scored.
    """
    from ortgrad.graphs.files.writing import write_text
    from ortgrad.tools.report.scores import documents, wording
    from ortgrad.tools.report.scores.html_page import scores_page
    from ortgrad.tools.train.display import Display
    from ortgrad.tools.train.inference import evaluate
    from ortgrad.tools.train.inference.opening import Use

    use, display = Use(**given), Display()
    read = [("--data", data), ("--class-names", use.class_names)]
    check_files([("--json", json), ("--html", html)], use.model, read)
    with display.showing_warnings():
        scores, examples = evaluate.evaluate(use, data, display)
    named = {"model": str(use.model), "data": examples.source.title}
    if json is not None:
        write_text(
            json, documents.document(named | documents.evaluation_fields(scores, examples.name))
        )
    if html is not None:
        facts = {"data": examples.source.title}
        write_text(html, scores_page(str(use.model), "EVALUATED", facts, scores, examples))
    say(*wording.terminal_lines(scores, examples.source.title))
    if scores.not_finite:
        display.warn(f"the output is not finite for {count(scores.not_finite, 'example')}")
    if scores.baseline and scores.baseline.beaten is False:
        display.warn(f"the model is no better than chance: {wording.at_chance(scores)}")
