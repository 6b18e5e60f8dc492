"""Text files with one sentence a line."""

import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

INVISIBLE = "\xad\u200b\u2060\ufeff"
WHITE_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))


def normalize(line: str) -> str:
    """Composed accents, and one space for each run of white space."""
    return " ".join(unicodedata.normalize("NFC", line).split())


def decode_lines(stream: Iterable[bytes], name: object) -> Iterator[str]:
    """The normalised lines of a binary stream. Only a line feed ends one, as for `wc -l`."""
    for number, raw in enumerate(stream, 1):
        try:
            line = raw.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise _not_utf8(name, number, error.object[error.start]) from None
        if "\0" in line:  # UTF-16 would otherwise pass
            raise _not_utf8(name, number, 0)
        if number == 1 and not line.endswith("\n") and "\r" in line.rstrip():
            raise ValueError(f"{name} ends its lines with carriage returns alone; save it with LF or CRLF")
        yield normalize(line)


def _not_utf8(name: object, number: int, byte: int) -> ValueError:
    return ValueError(f"{name} is not UTF-8 text: line {number} holds the byte 0x{byte:02x}; save it as UTF-8")


def read_lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        yield from decode_lines(file, path)


def check_aligned(first: object, first_count: int, second: object, second_count: int) -> None:
    if first_count != second_count:
        raise ValueError(
            f"{first} has {first_count:,} lines but {second} has {second_count:,}; each line needs its translation"
        )
    if not first_count:
        raise ValueError(f"{first} and {second} are empty")


class ParallelText(NamedTuple):
    """Two files whose lines translate each other. They are streamed, never held."""

    source: Path
    target: Path
    line_count: int

    @classmethod
    def checked(cls, source: Path, target: Path) -> "ParallelText":
        for path in (source, target):
            if path.exists() and not path.is_file():
                raise ValueError(f"{path} is a folder or a pipe, not a file that can be read more than once")
        source_count, target_count = (sum(1 for _ in read_lines(path)) for path in (source, target))
        check_aligned(source, source_count, target, target_count)
        return cls(source, target, source_count)

    def pairs(self) -> Iterator[tuple[str, str]]:
        return zip(read_lines(self.source), read_lines(self.target), strict=True)
