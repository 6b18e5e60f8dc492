"""A TSV of sentence pairs, as people, spreadsheets and Tatoeba write it."""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from fusedformer.training.text.files import BadQuoteError, read_lines, read_rows
from fusedformer.training.text.sentences import has_letter, normalize

_CELL = r'(?:"(?:[^"]|"")*+"|[^"\t]*+)'
_QUOTED_ROW = re.compile(rf"{_CELL}(?:\t{_CELL})*+\s*")
_SAMPLED_ROWS = 100
_TATOEBA_ATTRIBUTION = ("CC-BY", "CC0")


@dataclasses.dataclass(frozen=True)
class Tsv:
    path: Path
    quoted: bool = False  # quotes enclose cells, and are doubled inside them
    width: int = 2
    columns: tuple[int, int] = (0, 1)  # of the source and of its translation

    @classmethod
    def inspect(cls, path: Path) -> Self:
        """Returns how the file is laid out. Beside the pair it may have columns of ids, scores or attributions."""
        tsv = cls(path, quoted=_is_quoted(path))
        rows = list(itertools.islice((cells for _, cells in tsv._rows() if cells), _SAMPLED_ROWS))
        width = len(rows[0]) if rows else 0
        if width <= 2:
            return tsv
        columns = zip(*(cells for cells in rows if len(cells) == width), strict=True)
        with_text = [index for index, column in enumerate(columns) if any(map(_is_text, column))]
        if len(with_text) != 2:
            raise ValueError(
                f"{path} has {width} columns, {len(with_text)} of them with text, but a pair is a source and its "
                f"translation; keep those two, as with `cut -f 1,2`"
            )
        return dataclasses.replace(tsv, width=width, columns=(with_text[0], with_text[1]))

    def pairs(self) -> Iterator[tuple[str, str]]:
        source, target = self.columns
        for number, cells in self._rows():
            if cells and len(cells) != self.width:
                expected = "a pair is source, one tab, translation"
                if self.width > 2:
                    expected = f"the first has {self.width - 1}"
                raise ValueError(f"{self.path}: line {number} has {len(cells) - 1} tabs, but {expected}")
            yield (cells[source], cells[target]) if cells else ("", "")

    def notes(self) -> Iterator[str]:
        """Yields what the user should know of how the file is read."""
        if self.quoted:
            yield f"{self.path} has quoted cells, as a spreadsheet saves them; the quotes around a cell are not learnt"
        if self.width > 2:
            source, target = self.columns
            yield f"{self.path} has {self.width} columns; the pairs are columns {source + 1} and {target + 1}"

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yields each row's line number and its cells. A blank row has none."""
        if self.quoted:
            rows = read_rows(self.path, "\t")
        else:
            rows = ((number, line.split("\t")) for number, line in enumerate(read_lines(self.path), 1))
        for number, cells in rows:
            yield number, cells if any(map(normalize, cells)) else []


def _is_text(cell: str) -> bool:
    return has_letter(cell) and not cell.startswith(_TATOEBA_ATTRIBUTION)


def _is_quoted(path: Path) -> bool:
    """Whether the file has quotes, and only where a spreadsheet puts them. One `He said "no"` proves it plain."""
    lines = read_lines(path)
    lines_read = 0
    has_quotes = False
    try:
        for number, _ in read_rows(path, "\t"):
            as_written = "\n".join(itertools.islice(lines, number - lines_read))
            lines_read = number
            if '"' in as_written:
                if not _QUOTED_ROW.fullmatch(as_written):
                    return False
                has_quotes = True
    except BadQuoteError:
        return False
    return has_quotes
