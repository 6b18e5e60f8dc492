"""The generation loop: step until every sentence has ended, dropping those that have."""

import functools

import torch
from torch import Tensor, nn

from fusedformer.ops.linear import linear
from fusedformer.transformer import graphs
from fusedformer.transformer.cache import Cache
from fusedformer.transformer.packing import longest
from fusedformer.transformer.projection import product_dtype
from fusedformer.transformer.search import BeamSearch, Greedy, Sampling, Search
from fusedformer.transformer.search_options import SearchOptions

_REPLAYS_PER_SYNC = 8
_FEWEST_ROWS_WORTH_A_NEW_GRAPH = 128  # below that, a step's time hardly depends on its rows


def generate(embedding: nn.Embedding, cache: Cache, limits: Tensor, options: SearchOptions) -> Tensor:
    config = cache.decoder.config
    kind = BeamSearch if options.num_beams > 1 else Sampling if options.do_sample else Greedy
    search: Search = kind(limits, config, options)
    output_weight = embedding.weight.to(product_dtype(embedding.weight))

    def step() -> None:
        hidden = cache.step(embedding(cache.tokens.flatten()), search.active)
        logits = linear(hidden, output_weight).view(-1, cache.beams, config.vocab_size)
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
    with torch.inference_mode(False):  # a tensor that the caller may change, or train on
        return output[:, : longest((output != config.pad_id).sum(1))].clone(memory_format=torch.contiguous_format)


def _keeping(active: Tensor, alive: int) -> functools.partial[Tensor]:
    """Ended sentences near the front are overwritten by live ones from the back, so that little is copied."""
    holes, movers = (~active[:alive]).nonzero()[:, 0], active[alive:].nonzero()[:, 0] + alive
    return functools.partial(_move_and_cut, holes=holes, movers=movers, alive=alive)


def _move_and_cut(state: Tensor, holes: Tensor, movers: Tensor, alive: int) -> Tensor:
    return state.index_copy_(0, holes, state.index_select(0, movers))[:alive]
