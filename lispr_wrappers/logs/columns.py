"""Numeric columns from a CSV or Parquet file."""

import csv
import difflib
import io
import re
import unicodedata
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

try:
    import charset_normalizer
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv
    import pyarrow.parquet
except ImportError as error:
    raise ValueError("A CSV or Parquet log needs the extra: pip install 'lispr-wrappers[tables]'") from error

PARQUET_SUFFIXES = ".parquet", ".pq"
ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 200  # Data historians export a preamble above the header.
NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)$"
# In these patterns, {0} is a separator. An integer that it groups in thousands, and a number that contains it once.
GROUPED_INTEGER = r"^[+-]?[1-9]\d{{0,2}}([{0}]\d{{3}})+"
SINGLE_SEPARATOR = r"^[^{0}]*[{0}][\de+-]*$"
TIME_NAME = re.compile(
    r"(t|(date|elapsed|unix|sim)?[ _]?time[ _]?(stamp)?|date|zeit)([ _](m?s|sec|min|h|utc))?( ?[\[(].*)?"
)
TIME_CELL = re.compile(r"\s*(\d{4}([-./]\d\d?){2}|(\d\d?[-./]){2}\d{4}|(\S+ ){0,3}\d\d?:\d\d)")


class Columns(NamedTuple):
    """The requested columns of a table, without its empty rows.

    Attributes:
        numbers: Float arrays by column name, with NaN for an empty cell.
        episode_ids: An integer for each row, numbered in order of first occurrence.
        line_numbers: Each row's line in a CSV file, or `None` for Parquet.
        times: The unparsed columns that may hold timestamps, by name.
    """

    path: Path
    numbers: dict[str, np.ndarray]
    episode_ids: np.ndarray
    line_numbers: np.ndarray | None
    times: dict[str, Any]

    def describe_cell(self, name: str, row: int) -> str:
        """The location of a cell for error messages. A CSV row has the number that a spreadsheet shows."""
        return f"{self.path}, column {name!r}, row {row if self.line_numbers is None else self.line_numbers[row]}"


def _normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).strip("\ufeff#\"' \t").casefold().split())


def _find_column(path: Path, header: Sequence[str], name: str) -> int:
    """The index of the column with that name, or else with that name in another case or spacing."""
    indices = [index for index, actual in enumerate(header) if actual.strip() == name]
    indices = indices or [i for i, actual in enumerate(header) if _normalize_name(actual) == _normalize_name(name)]
    if len(indices) > 1:
        raise ValueError(f"{path}: expected one column {name!r}, got {len(indices)}.")
    if not indices:
        closest = difflib.get_close_matches(name, header, n=20, cutoff=0)
        raise ValueError(f"{path}: expected a column {name!r}. The closest column names are {closest}.")
    return indices[0]


def _find_header(path: Path, encoding: str, names: Sequence[str]) -> tuple[int, str, list[str]]:
    """The line count, the delimiter and the cells of the first record that contains the most of `names`."""
    with path.open(encoding=encoding) as file:
        text = "".join(islice(file, MAX_HEADER_LINE))
    expected, candidates = set(map(_normalize_name, names)), []
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text[: csv.field_size_limit()]), delimiter=delimiter, skipinitialspace=True)
        candidates += [(reader.line_num, delimiter, cells) for cells in reader]
    if not text.strip():
        raise ValueError(f"{path}: expected a header and rows, got an empty file.")
    return max(candidates, key=lambda candidate: len(expected.intersection(map(_normalize_name, candidate[2]))))


def _is_units_row(cells: Sequence[str | None]) -> bool:
    """Whether the row below the header has text but no number. A digit may follow a letter, as in `m3/h`."""
    return any(cells) and not any(re.match(r"\W*\d(?!/)", cell or "") for cell in cells)


def _read_csv(path: Path, names: Sequence[str]) -> tuple[dict[str, Any], np.ndarray]:
    """The named columns and any others that look like timestamps, as strings, and each row's line number."""
    match = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=10).best()
    if match is None:
        raise ValueError(f"{path}: expected CSV text in UTF-8, UTF-16 or Windows-1252, or the suffix .parquet.")
    encoding = match.encoding
    del match  # It holds the whole file.
    header_line, delimiter, header = _find_header(path, encoding, names)
    indices = [_find_column(path, header, name) for name in names]
    skipped_lines, invalid_rows = [], []

    def handle_invalid_row(row: Any) -> str:
        if row.text.strip(f' \t"{delimiter}\x1a') and not row.text.startswith("#"):
            invalid_rows.append(row)
            return "error"
        skipped_lines.append(row.number)
        return "skip"

    keys = [str(index) for index in range(len(header))]
    try:
        table = pyarrow.csv.read_csv(
            path,
            # Rows have line numbers only without threads.
            pyarrow.csv.ReadOptions(use_threads=False, skip_rows=header_line, column_names=keys, encoding=encoding),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string()), strings_can_be_null=True),
        )
    except pa.ArrowInvalid as error:
        if not invalid_rows:
            raise ValueError(f"{path}: {error}") from error
        row = invalid_rows[0]
        raise ValueError(
            f"{path}, row {row.number}: expected {len(header)} cells as in the header, got {row.actual_columns}."
        ) from error
    line_numbers = header_line + 1 + np.arange(len(table) + len(skipped_lines))
    line_numbers = line_numbers[~np.isin(line_numbers, skipped_lines)]
    has_content = np.any([column.is_valid().to_numpy() for column in table.columns], axis=0)
    if len(table) and _is_units_row([table[index][0].as_py() for index in indices]):
        has_content[0] = False
    table = table if has_content.all() else table.filter(has_content)
    cells = {
        name: table[index]
        for index, name in enumerate(header if len(table) else ())
        if index not in indices
        and (TIME_NAME.fullmatch(_normalize_name(name)) or TIME_CELL.match(table[index][0].as_py() or ""))
    }
    return cells | {name: table[index] for name, index in zip(names, indices, strict=True)}, line_numbers[has_content]


def _read_parquet(path: Path, names: Sequence[str]) -> dict[str, Any]:
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            header = file.schema_arrow.names
            actual_names = {name: header[_find_column(path, header, name)] for name in names}
            for field in file.schema_arrow:
                is_time = TIME_NAME.fullmatch(_normalize_name(field.name)) or pa.types.is_temporal(field.type)
                if is_time and field.name not in actual_names.values():
                    actual_names[field.name] = field.name
            table = file.read(list(set(actual_names.values())))
    except pa.ArrowInvalid as error:
        raise ValueError(f"{path}: {error}") from error
    return {name: table[actual] for name, actual in actual_names.items()}


def _normalize_cells(cells: Any) -> Any:
    """Trimmed lowercase text, in which booleans are 1 and 0 and a negative number starts with a hyphen."""
    cells = pc.utf8_lower(pc.utf8_trim_whitespace(cells))
    if not pc.all(pc.string_is_ascii(cells)).as_py():
        cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "−", "-")
    if pc.any(pc.or_(pc.ends_with(cells, ")"), pc.ends_with(cells, "-"))).as_py():  # Accounting formats.
        cells = pc.replace_substring_regex(cells, r"^\(([\d.,]+)\)$|^([\d.,]+)-$", r"-\1\2")
    for words, replacement in ((["true", "yes"], "1"), (["false", "no"], "0"), ([""], "nan")):
        cells = pc.if_else(pc.is_in(cells, pa.array(words)), replacement, cells)
    return cells


def _match_cells(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, pattern).fill_null(False)


def _infer_decimal_separator(columns: Columns, texts: dict[str, Any], has_points: bool) -> str:
    """The separator that occurs where it cannot be a thousands separator."""
    for separator in ",.":
        for cells in texts.values():
            is_grouped = _match_cells(cells, GROUPED_INTEGER.format(separator) + "$")
            if pc.any(pc.and_not(_match_cells(cells, SINGLE_SEPARATOR.format(separator)), is_grouped)).as_py():
                return separator
    for name, cells in texts.items():
        if not has_points and (row := pc.index(_match_cells(cells, r"^[+-]?\d+,\d{3}$"), True).as_py()) >= 0:
            raise ValueError(
                f"{columns.describe_cell(name, row)}: the comma in {cells[row].as_py()!r} may be a decimal or a "
                'thousands separator. Set decimal to "," or ".".'
            )
    return "."


def _parse_numbers(columns: Columns, name: str, cells: Any, decimal: str) -> np.ndarray:
    thousands = {".": ",", ",": "."}[decimal] + " '"
    is_grouped = _match_cells(cells, GROUPED_INTEGER.format(thousands) + rf"([{decimal}]\d*)?$")
    numbers = cells
    if pc.any(is_grouped).as_py():
        numbers = pc.if_else(is_grouped, pc.replace_substring_regex(cells, f"[{thousands}]", ""), cells)
    numbers = pc.replace_substring(numbers, decimal, ".")
    if (row := pc.index(pc.match_substring_regex(numbers, NUMBER), False).as_py()) >= 0:
        raise ValueError(f"{columns.describe_cell(name, row)}: expected a number, got {cells[row].as_py()!r}.")
    return numbers.cast(pa.float64()).to_numpy()


def _encode_episode_ids(columns: Columns, name: str, cells: Any) -> np.ndarray:
    cells = pc.utf8_trim_whitespace(cells.cast(pa.string()))
    if (row := pc.index(pc.equal(cells.fill_null(""), ""), True).as_py()) >= 0:
        raise ValueError(f"{columns.describe_cell(name, row)}: expected an episode id, got a missing value.")
    return pc.index_in(cells, cells.unique()).to_numpy()


def read_columns(
    path: Path, names: Sequence[str], episode: str | None, decimal: str | None, time: str | Literal[False] | None
) -> Columns:
    """Reads the columns `names` as numbers, the column `episode` as ids, and `time` as in `LogTable`."""
    all_names = [*names, *filter(None, [episode, time or None])]
    is_parquet = path.suffix.lower() in PARQUET_SUFFIXES
    cells, line_numbers = (_read_parquet(path, all_names), None) if is_parquet else _read_csv(path, all_names)
    if not (row_count := len(cells[names[0]])):
        raise ValueError(f"{path}: expected at least one row below the header, got none.")
    times = {name: cells[name] for name in cells if name == time or (time is None and name not in all_names)}
    columns, texts = Columns(path, {}, np.zeros(row_count, np.int32), line_numbers, times), {}
    if episode:
        columns.episode_ids[:] = _encode_episode_ids(columns, episode, cells[episode])
    for name in names:
        try:
            columns.numbers[name] = cells[name].cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowInvalid:
            texts[name] = _normalize_cells(cells[name].cast(pa.string()))
        except pa.ArrowNotImplementedError as error:
            raise ValueError(f"{path}, column {name!r}: expected numbers, got type {cells[name].type}.") from error
    if texts or decimal:
        has_points = any((values % 1 > 0).any() for values in columns.numbers.values())
        decimal = decimal or _infer_decimal_separator(columns, texts, has_points)
        if decimal == "," and not is_parquet:  # A point in a column that was cast may be a thousands separator.
            texts |= {name: _normalize_cells(cells[name]) for name in columns.numbers}
        for name, text in texts.items():
            columns.numbers[name] = _parse_numbers(columns, name, text, decimal)
    return columns
