"""Prints the commands' output.

Every line is escaped here, so that a name in a model cannot send control codes to the terminal.
"""

import contextlib
import io
import sys
import warnings
from collections.abc import Iterator

import click

from ortgrad.opset.core.errors import OrtGradError
from ortgrad.tools.text import printable

EXIT_CHECK_FAILED = 1
EXIT_BAD_INPUT = 2


def say(*lines: str) -> None:
    """Print results, on standard output."""
    click.echo("\n".join(map(printable, lines)))


def tell(line: str) -> None:
    """Print a note, a warning or an error, on standard error."""
    click.echo(printable(line), err=True)


@contextlib.contextmanager
def messages_as_text() -> Iterator[None]:
    """Show our errors, click's errors and Python's warnings as one escaped line each."""
    # The stream's encoding may lack a letter of a name, which must not end the command.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: tell(f"Warning: {message}")
            yield
    except click.exceptions.NoArgsIsHelpError:
        raise  # Its message is the page of help.
    except click.UsageError as error:
        raise click.UsageError(printable(error.format_message()), error.ctx) from error
    except (OrtGradError, MemoryError) as error:
        tell(f"Error: {'out of memory' if isinstance(error, MemoryError) else error}")
        sys.exit(EXIT_BAD_INPUT)
