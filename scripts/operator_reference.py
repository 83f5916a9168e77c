"""Writes docs/reference.md from the operators' schemas. A test holds the page to them."""

import re
from pathlib import Path

from ortgrad.opset.core.operator import DOMAIN, VERSION
from ortgrad.opset.core.table import OPERATORS

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
INTRODUCTION = f"""# Operator reference

<!-- Written by scripts/operator_reference.py. Change the records in opset/, not this page. -->

The domain is `{DOMAIN}`, version {VERSION}. `T` is float32, bfloat16 or float16, and `?` marks an
optional input or output. [Operators](operators.md) gives the exact meaning of each attribute.
"""


def ports(listed):
    return ", ".join(f"`{port.name}`{'?' * port.optional}: {port.role.value}" for port in listed)


def attribute_row(attribute):
    default = "None" if attribute.default is None else f"`{attribute.default}`"
    if isinstance(attribute.default, float):  # It has been rounded to float32.
        default = f"`{attribute.default:g}`"
    values = ", ".join(f"`{choice}`" for choice in attribute.choices)
    values = values or ("Any" if attribute.least is None else f"At least {attribute.least}")
    cells = attribute.kind.name.lower(), "Required" if attribute.required else default, values
    return f"| `{attribute.name}` | {' | '.join(cells)} |"


def section(operator):
    function = re.sub(r"\B(?=[A-Z])", "_", operator.name).lower()
    lines = [
        f"## {operator.name}\n",
        f"{operator.summary} As a function, it is `ortgrad.ops.{function}`.\n",
        f"- Inputs: {ports(operator.inputs)}",
        f"- Outputs: {ports(operator.outputs)}\n",
        "| Attribute | Type | Default | Values |\n|---|---|---|---|",
        *map(attribute_row, operator.attributes),
    ]
    return "\n".join(lines) + "\n"


def page():
    return "\n".join([INTRODUCTION, *map(section, OPERATORS.values())])


if __name__ == "__main__":
    PAGE.write_text(page())
