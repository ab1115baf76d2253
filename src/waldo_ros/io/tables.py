"""CSV tables, including those exported by spreadsheets."""

import csv
import io
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from waldo_ros.errors import InputError, first_line
from waldo_ros.text_files import read_text

MAX_TABLE_BYTES = 512 * 2**20
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20


def read_rows(
    path: Path, columns: Sequence[str], optional: Sequence[str] = (), *, needs_header: bool = True
) -> list[tuple[int, dict[str, str]]]:
    """Return each row's line number and cells, skipping titles above the header, empty rows and repeated headers."""
    try:
        text = read_text(path, MAX_TABLE_BYTES)
        if not text.strip():
            raise ValueError("it is empty")
        if text.startswith(("PK\x03", "\ufffd\ufffd\x11")):
            raise ValueError("it is a spreadsheet's own file: save it as CSV")
        delimiter, title_rows, header = _detect_layout(text, [name.lower() for name in columns], needs_header)
        column_indices = {name: header.index(name.lower()) for name in (*columns, *optional) if name.lower() in header}
        for name in (name for name in column_indices if header.count(name.lower()) > 1):
            raise ValueError(f"it has two columns named {name}")
        reader, rows = csv.reader(io.StringIO(text, None), delimiter=delimiter, skipinitialspace=True), []
        for cells in islice(reader, title_rows, None):
            is_comment = "".join(cells).startswith("#") and len(cells) < len(header)
            if is_comment or not any(map(str.strip, cells)) or _normalize_column_names(cells) == header:
                continue
            if any(map(str.strip, cells[len(header) :])):
                raise ValueError(f"line {reader.line_num} has more cells than the header: are there decimal commas?")
            cells += [""] * (len(header) - len(cells))
            rows.append(
                (reader.line_num, dict.fromkeys(optional, "") | {name: cells[k] for name, k in column_indices.items()})
            )
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error
    return rows


def parse_float(cell: str) -> float:
    return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def parse_integer(cell: str) -> int:
    """Parse `cell`. Reject "1,000", whose comma could be a decimal or a thousands separator."""
    if not (match := re.fullmatch(r"\s*([+-]?\d+)(?:[.,](?:0{0,2}|0{4,}))?\s*", cell)):
        raise ValueError(f"{cell!r} is not a plain whole number")
    return int(match[1])


def _detect_layout(text: str, expected: list[str], needs_header: bool) -> tuple[str, int, list[str]]:
    """Return the delimiter, the number of rows before the data, and the column names."""
    candidates = [
        (delimiter, k + 1, _normalize_column_names(cells))
        for delimiter in _DELIMITERS
        for k, cells in enumerate(
            islice(
                csv.reader(io.StringIO(text[:20000], None), delimiter=delimiter, skipinitialspace=True), _MAX_TITLE_ROWS
            )
        )
    ]
    best = max(
        candidates, key=lambda candidate: (len({*candidate[2]} & {*expected}), len(candidate[2]) == len(expected))
    )
    missing = [name for name in expected if name not in best[2]]
    if missing == expected and not needs_header:
        return best[0], 0, expected
    if missing:
        raise ValueError(f"it has no column {', '.join(missing)}")
    return best


def _normalize_column_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip("\ufeff# \t\xa0").lower()) for cell in cells]
