"""Takes a run to its end: judges it, writes its model and page, and gives the exit status."""

import dataclasses
import functools
from collections.abc import Callable

from ortgrad.graphs.files.loading import load_model
from ortgrad.graphs.files.models import read_model, write_model
from ortgrad.graphs.training.parallel.group import ALONE
from ortgrad.opset.core.signals import Stopped
from ortgrad.tools.console import EXIT_CHECK_FAILED
from ortgrad.tools.report.scores import wording
from ortgrad.tools.report.scores.curves import curves
from ortgrad.tools.report.scores.html_page import scores_page
from ortgrad.tools.text import count
from ortgrad.tools.train.checkpoints import BEST, MOST_SKIPS
from ortgrad.tools.train.inference.network import Network
from ortgrad.tools.train.loop import verdict
from ortgrad.tools.train.loop.run import TrainingRun
from ortgrad.tools.train.scoring.scores import Scores

_DICE = ("dice", "dice_cross_entropy")
_SIGNAL_STATUS = 128  # Shells report a signal as this plus its number.


@dataclasses.dataclass(frozen=True)
class _Candidate:
    """Holds the scores of the model after one step, and the function that writes that model."""

    step: int
    held_out: Scores | None
    sample: verdict.Sample
    write: Callable[[], None]


def finish(run: TrainingRun, checkpoint_every: int) -> int:
    """Trains, concludes, and returns the exit status, which is that of the first process."""
    # A signal would kill a process that left this block early, and a launcher then kills the rest.
    with run.catching_signals():
        try:
            status = _status(run, checkpoint_every)
        except BaseException:
            # The error comes to this last meeting even if an earlier one has shared it or another.
            # Otherwise a process that has merely been stopped would wait here.
            with run.group.sharing_errors():
                raise
        return int(run.group.meet("ending", status)[0])


def _status(run: TrainingRun, checkpoint_every: int) -> int:
    try:
        with run.group.sharing_errors():
            held_out = run.train(checkpoint_every)
        if not run.group.is_first:
            return 0
        # Only this process holds the best model and sees the files, so it does the rest by itself.
        run.scorer = dataclasses.replace(run.scorer, group=ALONE)
        sample = functools.cache(lambda: run.score(run.sample()))
        write = functools.partial(run.trainer.export, run.files.output)
        return _conclude(run, _Candidate(run.state.step, held_out, sample, write))
    except Stopped as stop:
        saved = f"Stopped after step {run.state.step:,}, and saved {run.files.checkpoint}"
        run.display.note(f"{saved}. Add --resume to continue.")
        return _SIGNAL_STATUS + stop.number


def _conclude(run: TrainingRun, last: _Candidate) -> int:
    state, recipe = run.state, run.schedule.recipe
    if state.skips >= MOST_SKIPS:
        cause: str | None = f"{count(MOST_SKIPS, 'step')} in a row were skipped"
    else:
        cause = verdict.divergence(run.history.losses(), last.held_out, last.sample)
    if cause is None and state.step < state.length:
        run.display.note(f"Stopping early: {count(state.stale_epochs, 'epoch')} without progress.")
    if recipe.keep == "last" or state.best_step in (None, state.step):
        return _deliver(run, last) if cause is None else _fail(run, cause, last, None)

    assert state.best_step is not None
    attached = run.trainer.attachments.items()
    files = {name.removeprefix(BEST): data for name, data in attached if name.startswith(BEST)}
    with run.files.unpacked(files) as path:
        network = Network(load_model(path), run.placement)
        scorer = dataclasses.replace(run.scorer, run=network.run, inputs=network.inputs)
        best = _Candidate(
            state.best_step,
            run.score(run.validation, scorer),
            functools.cache(lambda: run.score(run.sample(), scorer)),
            lambda: write_model(read_model(path), run.files.output),
        )
        return _deliver(run, best) if cause is None else _fail(run, cause, last, best)


def _deliver(run: TrainingRun, kept: _Candidate) -> int:
    poor = verdict.at_chance(kept.held_out, kept.sample)
    kept.write()
    facts = {}
    if kept.held_out is not None and kept.held_out.masks:
        for line in wording.class_table(kept.held_out):
            run.display.result(line)
    if kept.held_out is not None and run.schedule.recipe.keep == "best":
        facts["kept"] = f"the best, of {_epoch(run, kept)}"
        run.display.result(f"Kept {_epoch(run, kept)}: validation {wording.brief(kept.held_out)}")
    run.display.result(f"Wrote {run.files.output}.")
    if poor is not None:
        why = wording.at_chance(poor, "held-out example" if poor is kept.held_out else "example")
        advice = "Check the labels, and try another --lr or more --epochs"
        run.display.warn(f"the model is no better than chance: {why}. {advice}.")
    _write_page(run, "TRAINED" if poor is None else "AT CHANCE", kept, facts)
    return 0


def _fail(run: TrainingRun, cause: str, last: _Candidate, best: _Candidate | None) -> int:
    """Reports a run that diverged. A good earlier epoch is written only where no file is lost."""
    output, outcome = run.files.output, "No model was written"
    if best and best.held_out and not verdict.at_chance(best.held_out, best.sample):
        before = f"The best model before that, of {_epoch(run, best)},"
        if output.exists():
            again = f"--resume --checkpoint {run.files.checkpoint} with another -o writes it"
            outcome = f"{before} does not replace {output}; {again}"
        else:
            best.write()
            outcome = f"{before} is in {output}"
    advice = f"Try a lower --lr than {run.schedule.recipe.lr:g}, or --clip-norm"
    run.display.note(f"Error: the run diverged: {cause}. {outcome}. {advice}.")
    _write_page(run, "DIVERGED", last, {"advice": f"{advice}."}, cause)
    return EXIT_CHECK_FAILED


def _write_page(
    run: TrainingRun, word: str, shown: _Candidate, facts: dict[str, str], headline: str = ""
) -> None:
    if run.files.html is None:
        return
    recipe = run.schedule.recipe
    same = not (recipe.loss in _DICE or recipe.label_smoothing or recipe.class_weights)
    examples = run.validation if shown.held_out else run.sample()
    page = scores_page(
        str(run.files.output),
        word,
        facts | run.facts,
        shown.held_out or shown.sample(),
        examples,
        noun="held-out example" if shown.held_out else "training example",
        headline=headline,
        curves=curves(
            run.history.entries(), shown.step, "validation" if same else "validation cross-entropy"
        ),
    )
    run.files.write_page(page)


def _epoch(run: TrainingRun, candidate: _Candidate) -> str:
    return f"epoch {run.schedule.epoch(candidate.step - 1) + 1}, step {candidate.step}"
