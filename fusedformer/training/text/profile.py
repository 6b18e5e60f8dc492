"""What a model saw in training. Given anything else it drops or invents words, so a translator keeps within this."""

import dataclasses
import math

SPARE_TOKENS = 10


@dataclasses.dataclass(frozen=True)
class CorpusProfile:
    """`translator.json` stores these fields by name: a new one needs a default that suits older runs."""

    longest_source: int  # tokens
    longest_target: int | None = None
    length_ratio: float = 2.0  # target tokens for each source token, with room for nearly every pair
    sentences_per_line: int = 1  # 19 source lines in 20 had at most this many
    has_letterless_lines: bool = True  # such as "42" or "* * *"
    source_language: str = "en"
    source_alphabet: str | None = None  # None for the whole vocabulary's

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            well_typed = isinstance(value, int | float if field.type is float else field.type)  # type: ignore[arg-type]
            if not well_typed or (type(value) in (int, float) and not 0 < value < math.inf):
                raise ValueError(f"{field.name} cannot be {value!r}")

    def output_limit(self, source_tokens: int) -> int:
        """Returns the most tokens that a translation needs. Past them, a model is repeating itself."""
        return math.ceil(min(self.length_ratio * source_tokens, self.longest_target or math.inf)) + SPARE_TOKENS

    def most_positions(self) -> int:
        """Returns enough positions for any source and any translation."""
        return 1 + max(self.longest_source, self.output_limit(self.longest_source + 1))
