"""Tables in Markdown and CSV, with users' text escaped."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any


def escape_markdown(text: str) -> str:
    """The text on one line, with Markdown syntax escaped."""
    return re.sub(r"([\\`*_\[\]<>|&~])", r"\\\1", " ".join(text.split()))


def format_markdown_table(rows: Sequence[dict[str, Any]]) -> str:
    """The keys are the columns. A column that holds only `None` is omitted."""
    columns = [column for column in rows[0] if any(row[column] is not None for row in rows)]
    cells = [columns, *([("" if row[column] is None else str(row[column])) for column in columns] for row in rows)]
    lines = ["| " + " | ".join(map(escape_markdown, line)) + " |" for line in cells]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]]) + "\n"


def format_csv_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """CSV text. A cell that a spreadsheet would evaluate as a formula is prefixed with an apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in (header, *rows):
        writer.writerow(re.sub(r"^(?=[=+\-@\t\r])", "'", cell) if isinstance(cell, str) else cell for cell in row)
    return text.getvalue()
