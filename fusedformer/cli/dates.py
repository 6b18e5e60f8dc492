"""The demo's task: dates as people write them, to ISO dates, a character at a time."""

import datetime
import random
import string
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_SYMBOLS = ["<pad>", "<start>", "<end>", *string.ascii_lowercase, *string.digits, *" ,-./"]
_IDS = {symbol: index for index, symbol in enumerate(_SYMBOLS)}
_FORMATS = ("%d %B %Y", "%B %d, %Y", "%A, %d %b %Y", "%d.%m.%Y", "%m/%d/%Y")
_FIRST_DAY = datetime.date(1950, 1, 1)
_DAYS = 36_500
VOCAB_SIZE = len(_SYMBOLS)

Example = tuple[str, str]


def examples(count: int, generator: random.Random, held_out: bool = False) -> list[Example]:
    """Returns random dates, written and in ISO form. Every tenth day is held out from training."""
    days = [10 * generator.randrange(_DAYS // 10) + (0 if held_out else generator.randint(1, 9)) for _ in range(count)]
    dates = [_FIRST_DAY + datetime.timedelta(day) for day in days]
    return [(date.strftime(generator.choice(_FORMATS)).lower(), date.isoformat()) for date in dates]


def batch(pairs: Sequence[Example]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the padded source, decoder input and labels."""
    target = _encode(["<start>", *iso, "<end>"] for _, iso in pairs)
    return _encode(written for written, _ in pairs), target[:, :-1], target[:, 1:]


def _encode(texts: Iterable[Iterable[str]]) -> Tensor:
    return pad_sequence([torch.tensor([_IDS[symbol] for symbol in text]) for text in texts], batch_first=True)


def decode(ids: Tensor) -> list[str]:
    return ["".join(_SYMBOLS[token] for token in row if token > _IDS["<end>"]) for row in ids.tolist()]
