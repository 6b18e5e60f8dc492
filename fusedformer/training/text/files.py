"""Text files, plain or gzipped, read a little at a time."""

import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

_BYTES_AT_ONCE = 2**17
_ARCHIVE = re.compile(rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|PK\x03\x04|\x28\xb5\x2f\xfd")  # gzip, bzip2, xz, zip, zstd
_LONGEST_CELL = 2**24  # characters


class BadQuoteError(ValueError):
    """A file cannot be read as quoted cells."""


def stream_blocks(stream: io.BufferedIOBase, name: object, allow_cr: bool = False) -> Iterator[list[str]]:
    """Yields lists of the lines that are ready: one for each line typed, many from a file.

    Only a line feed ends a line. A file that has carriage returns in their place is refused, unless `allow_cr`.
    """
    count = 0
    while data := stream.read1(_BYTES_AT_ONCE):
        if not data.endswith(b"\n"):
            data += stream.readline()
        if allow_cr and b"\n" not in data.rstrip():
            data = data.replace(b"\r", b"\n")
        if not count:
            _check_is_text(data, name)
        lines = data.removesuffix(b"\n").split(b"\n")
        yield [_decode(line, name, number) for number, line in enumerate(lines, count + 1)]
        count += len(lines)


def _check_is_text(start: bytes, name: object) -> None:
    if _ARCHIVE.match(start):
        raise ValueError(f"{name} is compressed; unpack it, or give a gzip file whose name ends in .gz")
    if b"\n" not in start and b"\r" in start.rstrip():
        raise ValueError(f"{name} ends its lines with carriage returns alone; save it with LF or CRLF")


def _decode(line: bytes, name: object, number: int) -> str:
    try:
        if b"\0" not in line:  # UTF-16 would otherwise pass
            return line.decode().removeprefix("\ufeff")
        byte = 0
    except UnicodeDecodeError as error:
        byte = line[error.start]
    raise ValueError(f"{name} is not UTF-8 text: line {number} holds the byte 0x{byte:02x}; save it as UTF-8")


def read_blocks(path: Path, allow_cr: bool = False) -> Iterator[list[str]]:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        try:
            yield from stream_blocks(file, path, allow_cr)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is truncated or is not a gzip file ({error})") from None


def read_lines(path: Path, allow_cr: bool = False) -> Iterator[str]:
    return itertools.chain.from_iterable(read_blocks(path, allow_cr))


def read_rows(path: Path, delimiter: str, allow_cr: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Yields the cells of each row of a CSV, with the number of its last line. A quoted cell may span lines."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    lines = (line.removesuffix("\r").replace("\r", " ") + "\n" for line in read_lines(path, allow_cr))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise BadQuoteError(f"{path}: a quote is out of place, at or before line {reader.line_num} ({error})") from None


def count_lines(path: Path) -> int:
    """Returns the count. It reads the whole file, and so finds what is wrong with it before any work."""
    return sum(map(len, read_blocks(path)))


def check_aligned(first: object, first_count: int, second: object, second_count: int) -> None:
    if first_count != second_count:
        raise ValueError(
            f"{first} has {first_count:,} lines but {second} has {second_count:,}; each line needs its translation"
        )
    if not first_count:
        raise ValueError(f"{first} and {second} are empty")
