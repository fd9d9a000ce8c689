"""Writes api.md from the package's docstrings: python docs/write_api.py"""

import inspect
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import lispr_wrappers

HEADER = "# API reference\n\nEverything here is imported from `lispr_wrappers`. `docs/write_api.py` writes this page.\n"
TITLES = {
    "wrappers": "Wrappers",
    "training": "Training",
    "policies": "Policies",
    "sources": "Sources",
    "gating": "Settings",
    "logs": "Logs",
    "safety": "Evidence",
    "evaluation": "Evaluation",
    "publishing": "Publishing",
    "recipes": "Recipes",
    "reporting": "Reports",
    "benchmark": "Benchmarks",
    "tabular": "Tabular methods",
    "lifelong": "Lifelong transfer",
    "sb3": "MaxQInit for DQN",
    "envs": "Environments",
}


def _format_signature(item: Any) -> str:
    if inspect.isclass(item) and issubclass(item, BaseModel):
        fields = {name: field for name, field in item.model_fields.items() if name != "kind"}
        arguments = [name if field.is_required() else f"{name}={field.default!r}" for name, field in fields.items()]
    elif inspect.isclass(item) and issubclass(item, Exception):
        return ""
    else:
        parameters = inspect.signature(item.__init__ if inspect.isclass(item) else item).parameters.values()
        arguments = [
            str(parameter.replace(annotation=parameter.empty)) for parameter in parameters if parameter.name != "self"
        ]
    return "(" + re.sub(r"(Evidence|PredictedGain|ActionNoise)\(.*?\)", r"\1()", ", ".join(arguments)) + ")"


def _format_docstring(item: Any) -> str:
    """A Google docstring, with each of its sections as a list."""
    text = re.sub(r"\n {8}", " ", inspect.cleandoc(item.__doc__))
    text = re.sub(r"(?m)^ {4}([\w*]+): ", r"- `\1`: ", text)
    return re.sub(r"(?m)^(Args|Attributes|Returns|Raises):\n *", r"\1:\n\n", text)


def _format_members(owner: type) -> list[str]:
    """A line for each public method and property that the class itself documents."""
    lines = []
    for name in vars(owner):
        member = None if name.startswith(("_", "lispr_", "model_")) else getattr(owner, name)
        is_property = isinstance(member, property | cached_property)
        if (is_property or inspect.isroutine(member)) and member.__doc__:
            call = name if is_property else name + _format_signature(member)
            lines.append(f"#### `{owner.__name__}.{call}`\n\n{_format_docstring(member)}\n")
    return lines


def render_page() -> str:
    """The reference, as Markdown."""
    items, parts = [getattr(lispr_wrappers, name) for name in lispr_wrappers.__all__], [HEADER]
    for package, title in TITLES.items():
        parts.append(f"## {title}\n")
        for item in (item for item in items if item.__module__.split(".")[1] == package):
            parts.append(
                f"### `{item.__name__}`\n\n`{item.__name__}{_format_signature(item)}`\n\n{_format_docstring(item)}\n"
            )
            if inspect.isclass(item) and package != "gating":  # A threshold's methods are internal to the gate.
                parts += _format_members(item)
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render_page(), encoding="utf-8")
