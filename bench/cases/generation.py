"""Generation beside transformers' `generate` on a Marian model of equal size. Both emit a fixed number of tokens."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fusedformer as ff
from bench import sentences
from bench.case import OURS, Case, Setting, Step


def _ours(config: ff.TransformerConfig, setting: Setting, source: Tensor, options: dict[str, Any]) -> Step:
    model = ff.Transformer(config).to(setting.device, setting.dtype).eval()
    return lambda: torch.tensor(model.generate(source, **options).shape)


def _marian(
    config: ff.TransformerConfig, setting: Setting, source: Tensor, options: dict[str, Any], static: bool = False
) -> Step:
    import transformers

    sizes = {"layers": config.num_decoder_layers, "attention_heads": config.num_heads, "ffn_dim": config.d_ff}
    marian = transformers.MarianConfig(
        vocab_size=config.vocab_size, d_model=config.d_model, activation_function="relu", scale_embedding=True,
        pad_token_id=0, decoder_start_token_id=1, eos_token_id=2, forced_eos_token_id=None,
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()},
    )  # fmt: skip
    model = transformers.MarianMTModel(marian).to(setting.device, setting.dtype).eval()
    if static:  # on a GPU, transformers then compiles the decoding step into a CUDA graph
        options = options | {"cache_implementation": "static"}
    return lambda: torch.tensor(model.generate(source, attention_mask=source != 0, **options)[:, 1:].shape)


def _case(setting: Setting, batch_size: int, num_beams: int) -> Case:
    config = setting.pick(gpu=sentences.BASE, cpu=sentences.SMALL, quick=sentences.TINY)
    lengths = sentences.NEWS_LENGTHS if setting.on_gpu else sentences.MULTI30K_LENGTHS
    new_tokens = setting.pick(gpu=32, cpu=20, quick=4)
    options = {"num_beams": num_beams, "min_new_tokens": new_tokens, "max_new_tokens": new_tokens}

    def prepare(contender: Callable[..., Step]) -> Step:
        pairs = sentences.sentence_pairs(batch_size, lengths, config.vocab_size)
        return contender(config, setting, sentences.padded_batch(pairs, setting.device)[0], options)

    contenders: dict[str, Callable[..., Step]] = {OURS: _ours, "transformers": _marian}
    if not setting.quick:
        contenders["transformers, static cache"] = partial(_marian, static=True)
    return Case(
        f"generation/{'greedy' if num_beams == 1 else f'beam {num_beams}'}/{batch_size}x{new_tokens}",
        {name: partial(prepare, contender) for name, contender in contenders.items()},
        target=2.0,
        tolerance=0.0,
    )


def cases(setting: Setting) -> Iterator[Case]:
    for num_beams in (1, 4):
        for batch_size in setting.pick(gpu=[1, 64], cpu=[1, 64], quick=[8]):
            yield _case(setting, batch_size, num_beams)
