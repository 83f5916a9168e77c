"""Programs written against a release keep working: functions, arguments, flags and schemas.

surface.txt has a line for each promise. Lines may be added, and never changed or removed. To add
the new ones, run this file with Python.
"""

import dataclasses
import inspect
from pathlib import Path

import click

import ortgrad
from ortgrad.opset.core.operator import DOMAIN, VERSION
from ortgrad.opset.core.table import OPERATORS
from ortgrad.tools.cli import main
from ortgrad.tools.report import Element, NodeResult, OutputResult

PINNED = Path(__file__).with_name("surface.txt")
RESULTS = (ortgrad.Report, NodeResult, OutputResult, Element)  # Users read them, and make none.


def function_lines(name, function):
    yield f"{name}()"
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = f"#{place}" if each.kind == each.POSITIONAL_OR_KEYWORD else each.kind.description
        default = "required" if each.default is each.empty else f"= {each.default!r}"
        if each.name != "self":
            yield f"{name}({each.name}) {where} {default}"


def class_lines(name, cls):
    if issubclass(cls, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in cls.__mro__[1:-2])
        return
    if cls not in RESULTS:
        yield from function_lines(name, cls)
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    members = {*dir(cls), *inspect.get_annotations(cls), *(field.name for field in fields)}
    members.discard("evidence")  # Only our own reports read it.
    for member in sorted(each for each in members if not each.startswith("_")):
        value = getattr(cls, member, None)
        is_method = inspect.isroutine(value)
        yield from function_lines(f"{name}.{member}", value) if is_method else [f"{name}.{member}"]


def module_lines(module):
    for member in module.__all__:
        name, value = f"{module.__name__}.{member}", getattr(module, member)
        if inspect.ismodule(value):
            yield from module_lines(value)
        else:
            yield from (class_lines if inspect.isclass(value) else function_lines)(name, value)


def command_lines():
    for name, command in main.commands.items():
        yield f"ortgrad {name}"
        for each in command.params:
            is_argument = isinstance(each, click.Argument)
            for flag in [each.name.upper()] if is_argument else [*each.opts, *each.secondary_opts]:
                value = "" if is_argument or each.is_flag else " VALUE"
                yield f"ortgrad {name} {flag}{value} {'required' if each.required else 'optional'}"
                choices = getattr(each.type, "choices", ())
                yield from (f"ortgrad {name} {flag} {choice}" for choice in choices)


def operator_lines():
    for operator in OPERATORS.values():
        name = f"{DOMAIN} {VERSION} {operator.name}"
        for kind, ports in (("input", operator.inputs), ("output", operator.outputs)):
            for place, port in enumerate(ports):
                yield f"{name} {kind} #{place} {port.name}{'?' * port.optional}: {port.role.value}"
        for each in operator.attributes:
            default = "required" if each.required else f"= {each.default!r}"
            yield f"{name} {each.name}: {each.kind.name} {default}"
            yield from (f"{name} {each.name} may be {choice!r}" for choice in each.choices)


def surface():
    parts = (line for cls in RESULTS[1:] for line in class_lines(cls.__name__, cls))
    return {*module_lines(ortgrad), *parts, *command_lines(), *operator_lines()}


def pinned():
    return set(PINNED.read_text().splitlines())


def test_no_promise_is_broken():
    assert sorted(pinned() - surface()) == []


def test_nothing_became_public_by_accident():
    assert sorted(surface() - pinned()) == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | surface())))
