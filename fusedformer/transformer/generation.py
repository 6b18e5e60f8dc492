"""The generation loop: step until every sentence has ended, dropping those that have."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from fusedformer import graphs
from fusedformer.ops.precision import product_dtype
from fusedformer.ops.torch_path.linear import linear
from fusedformer.transformer.cache import Cache, Keep
from fusedformer.transformer.packing import longest
from fusedformer.transformer.rows import Rows
from fusedformer.transformer.search import BeamSearch, Greedy, Sampling, Search
from fusedformer.transformer.search_options import SearchOptions

_SLOTS_WORTH_WASTING = 2**13
_REPLAYS_PER_SYNC = 8
_FEWEST_ROWS_WORTH_A_NEW_GRAPH = 128  # below that, a step's time hardly depends on its rows


def generate(
    embedding: nn.Embedding,
    make_cache: Callable[[Rows, Tensor], Cache],
    inputs: Rows,
    limits: Tensor,
    options: SearchOptions,
    pad_id: int,
) -> Tensor:
    """Up to `limits` tokens for each input. `make_cache(inputs, limits)` runs the model up to the first step."""
    output = limits.new_full((len(limits), longest(limits)), pad_id)
    for chosen in _groups(inputs.lengths + limits):
        tokens = _search(embedding, make_cache(inputs.select(chosen), limits[chosen]), limits[chosen], options)
        output[chosen, : tokens.shape[1]] = tokens
    with torch.inference_mode(False):  # a tensor that the caller may change, or train on
        return output[:, : longest((output != pad_id).sum(1))].clone(memory_format=torch.contiguous_format)


def _groups(sizes: Tensor) -> Iterator[Tensor]:
    """Masks that part the sentences. A cache gives each the room of its longest, so a few long ones go apart."""
    left = torch.ones_like(sizes, dtype=torch.bool)
    while len(rest := sizes[left]):
        wasteful = len(rest) * longest(rest) > 4 * int(rest.sum()) + _SLOTS_WORTH_WASTING
        chosen = left & (4 * sizes > longest(rest)) if wasteful else left
        yield chosen
        left = left & ~chosen


def check_finite(logits: Tensor) -> None:
    """An argmax would turn NaN into an ordinary token."""
    if not logits.isfinite().all():
        raise ValueError("generate: the logits are not finite; the weights or the input hold NaN or infinity")


def _search(embedding: nn.Embedding, cache: Cache, limits: Tensor, options: SearchOptions) -> Tensor:
    config = cache.decoder.config
    kind = BeamSearch if options.num_beams > 1 else Sampling if options.do_sample else Greedy
    search: Search = kind(limits, config, options)
    output_weight = embedding.weight.to(product_dtype(embedding.weight))
    sum_of_logits = torch.zeros((), device=limits.device)

    def step() -> None:
        hidden = cache.step(embedding(cache.tokens.flatten()), search.active)
        logits = linear(hidden, output_weight).view(-1, cache.beams, config.vocab_size)
        sum_of_logits.add_(logits.sum(dtype=torch.float32))
        cache.advance(*search.choose(logits), search.active)

    graphed = graphs.can_capture(limits.device)
    run = graphs.Replayed(step, limits.device, brief=True)
    output, sentences = search.output.clone(), torch.arange(len(limits), device=limits.device)
    steps_left = output.shape[1]
    while steps_left and (alive := int(search.active.sum())):
        ended = len(sentences) - alive
        if ended and (not graphed or (ended >= alive and ended * cache.beams >= _FEWEST_ROWS_WORTH_A_NEW_GRAPH)):
            output[sentences] = search.output
            keep = _keeping(search.active, alive)
            sentences = keep(sentences)
            cache.shrink(keep)
            search.shrink(keep)
            run = graphs.Replayed(step, limits.device, brief=True)
        for _ in range(min(_REPLAYS_PER_SYNC if graphed else 1, steps_left)):
            run()
            steps_left -= 1
    output[sentences] = search.output
    check_finite(sum_of_logits)
    return output


def _keeping(active: Tensor, alive: int) -> Keep:
    """Ended sentences near the front are overwritten by live ones from the back, so that little is copied."""
    holes, movers = (~active[:alive]).nonzero()[:, 0], active[alive:].nonzero()[:, 0] + alive
    return functools.partial(_move_and_cut, holes=holes, movers=movers, alive=alive)


def _move_and_cut(state: Tensor, holes: Tensor, movers: Tensor, alive: int) -> Tensor:
    return state.index_copy_(0, holes, state.index_select(0, movers))[:alive]
