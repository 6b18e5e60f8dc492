"""The sentence pairs that the user gave."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from fusedformer.training.text.files import check_aligned, count_lines, read_lines
from fusedformer.training.text.sentences import normalize
from fusedformer.training.text.tsv import Tsv


@dataclasses.dataclass(frozen=True)
class ParallelText:
    """Two files whose lines translate each other, or one TSV of pairs. They are streamed, never held."""

    paths: tuple[Path, ...]
    line_count: int
    tsv: Tsv | None = None
    raw: bool = False  # as runs that began in format 1 read it: invisible characters count, and every line is tokenised

    @classmethod
    def checked(cls, *paths: Path) -> Self:
        """Reads the files through, so that what is wrong with them is found before any work."""
        for path in paths:
            if path.exists() and not path.is_file():
                raise ValueError(f"{path} is a folder or a pipe, not a file that can be read more than once")
        if len(paths) == 2:
            count = count_lines(paths[0])
            check_aligned(paths[0], count, paths[1], count_lines(paths[1]))
            return cls(paths, count)
        tsv = Tsv.inspect(paths[0])
        count = sum(1 for _ in tsv.pairs())
        if not count:
            raise ValueError(f"{paths[0]} is empty")
        return cls(paths, count, tsv)

    def __str__(self) -> str:
        return " and ".join(map(str, self.paths))

    def pairs(self) -> Iterator[tuple[str, str]]:
        """Yields each source and its translation, normalised."""
        pairs = self.tsv.pairs() if self.tsv else zip(*map(read_lines, self.paths), strict=True)
        for source, target in pairs:
            yield normalize(source, keep_invisible=self.raw), normalize(target, keep_invisible=self.raw)

    def source_language(self) -> str:
        """Returns the code that ends the source file's name, as in train.de or train.de.gz; else English's."""
        named = re.search(r"\.([a-z]{2})$", self.paths[0].name.removesuffix(".gz"))
        return named[1] if named else "en"
