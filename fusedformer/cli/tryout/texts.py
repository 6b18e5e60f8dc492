"""The user's examples, from plain text, JSON Lines or CSV."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from fusedformer.training.text.files import BadQuoteError, read_lines, read_rows

MOST_EXAMPLES = 100_000
_DELIMITERS = ",;\t|"
_ROWS_BEFORE_HEADER = 10  # a spreadsheet may start with a title


def read_texts(path: Path, column: str | None) -> list[str]:
    """Returns the file's first `MOST_EXAMPLES` examples that are not blank."""
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"--data: there is no file {path}")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".jsonl", ".ndjson", ".json"):
        texts = _json_column(path, column)
    elif suffix == ".csv" or (suffix == ".tsv" and column):
        texts = _csv_column(path, column)
    elif column:
        raise ValueError(f"--column needs a .jsonl, .csv or .tsv file, but {path} is read as one example a line")
    else:
        texts = read_lines(path, allow_cr=True)
    examples = list(itertools.islice(filter(None, map(str.strip, texts)), MOST_EXAMPLES))
    if not examples:
        raise ValueError(f"{path} is empty: it holds no text" + (f" in the column {column!r}" if column else ""))
    return examples


def _find_column(names: Sequence[str], column: str | None) -> int | None:
    """Returns the column's index. Case and spaces count only where they tell two columns apart."""
    wanted = column or "text"
    if wanted in names:
        return names.index(wanted)
    plain = [name.strip().casefold() for name in names]
    return plain.index(wanted.strip().casefold()) if wanted.strip().casefold() in plain else None


def _missing_column(path: Path, names: Sequence[str], column: str | None) -> ValueError:
    present = ", ".join(repr(name[:30]) for name in names[:20])
    return ValueError(f"{path} has no column {column or 'text'!r}, only {present}; name one with --column")


def _json_column(path: Path, column: str | None) -> Iterator[str]:
    names: dict[str, None] = {}
    found = False
    for number, line in enumerate(read_lines(path, allow_cr=True), 1):
        if not line.strip():
            continue
        record = None
        with contextlib.suppress(ValueError):
            record = json.loads(line)
        if not isinstance(record, dict):
            raise ValueError(f"{path} is not JSON Lines: line {number} is not one whole JSON object")
        index = _find_column(list(record), column)
        if index is None:
            names |= dict.fromkeys(record)
            continue
        found = True
        name, value = list(record.items())[index]
        if isinstance(value, dict | list):
            raise ValueError(f"{path}: on line {number}, {name!r} holds a {type(value).__name__}, not text")
        if value is not None:
            yield str(value)
    if names and not found:
        raise _missing_column(path, list(names), column)


def _csv_column(path: Path, column: str | None) -> Iterator[str]:
    """The header is the first row that names the column. The delimiter is the one that cuts it the most."""
    starts = {delimiter: _first_rows(path, delimiter) for delimiter in _DELIMITERS}
    headers = [
        (delimiter, number, cells, index)
        for delimiter, rows in starts.items()
        for number, cells in rows
        if (index := _find_column(cells, column)) is not None
    ]
    if not headers:
        if first_rows := [rows[0][1] for rows in starts.values() if rows]:
            raise _missing_column(path, max(first_rows, key=len), column)
        return
    delimiter, header_number, header, index = min(headers, key=lambda found: (found[1], -len(found[2])))
    if len(header) == 1:
        delimiter = "\t"  # with one column, a comma needs no quotes
    for number, cells in read_rows(path, delimiter, allow_cr=True):
        if number <= header_number:
            continue
        if len(header) == 1:
            yield delimiter.join(cells)
        elif any(map(str.strip, cells[len(header) :])):
            raise ValueError(f"{path}: line {number} has {len(cells)} cells, but the header has {len(header)}")
        else:
            yield from cells[index : index + 1]


def _first_rows(path: Path, delimiter: str) -> list[tuple[int, list[str]]]:
    rows = []
    with contextlib.suppress(BadQuoteError):  # as a wrong delimiter may give
        for number, cells in itertools.islice(read_rows(path, delimiter, allow_cr=True), _ROWS_BEFORE_HEADER):
            if any(map(str.strip, cells)):
                rows.append((number, cells))
    return rows
