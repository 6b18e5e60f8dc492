"""Choosing the next tokens from logits. As in the cache, state changes in place and is never read by the host."""

import math

import torch
from torch import Tensor

from fusedformer import graphs
from fusedformer.ops.beams import beam_step
from fusedformer.ops.precision import at_least_fp32
from fusedformer.transformer.cache import Keep
from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.packing import longest
from fusedformer.transformer.search_options import SearchOptions


class Search:
    """`output` holds each sentence's tokens, and is final once the sentence is no longer `active`."""

    def __init__(self, limits: Tensor, config: TransformerConfig, options: SearchOptions) -> None:
        self._config, self._options, self._limits = config, options, limits.clone()
        self._length = limits.new_zeros(1)  # tokens chosen so far
        self.active = limits > 0
        self.output = limits.new_full((len(limits), longest(limits)), config.pad_id)
        self._banned = torch.arange(config.vocab_size, device=limits.device) == config.pad_id

    def shrink(self, keep: Keep) -> None:
        self._limits, self.active, self.output = map(keep, (self._limits, self.active, self.output))

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """From [sentences, beams, vocabulary] logits: each beam's next token, and the beam that it continues."""
        raise NotImplementedError

    def _banned_tokens(self) -> Tensor:
        if self._options.min_new_tokens:
            self._banned.narrow(0, self._config.eos_id, 1).copy_(self._length < self._options.min_new_tokens)
        return self._banned


class Greedy(Search):
    def choose(self, logits: Tensor) -> tuple[Tensor, None]:
        logits = logits[:, 0]
        logits[:, self._config.pad_id].fill_(-math.inf)
        if self._options.min_new_tokens:
            logits[:, self._config.eos_id].masked_fill_(self._length < self._options.min_new_tokens, -math.inf)
        tokens = self._pick(logits)
        self.output.index_copy_(1, self._length, torch.where(self.active, tokens, self._config.pad_id)[:, None])
        self._length += 1
        self.active &= (tokens != self._config.eos_id) & (self._length < self._limits)
        return tokens[:, None], None

    def _pick(self, logits: Tensor) -> Tensor:
        if logits.is_cpu and logits.dtype == torch.float32 and not graphs.can_capture(logits.device):
            return torch.from_numpy(logits.numpy().argmax(1))  # vectorised, and so ten times as fast as torch's
        return logits.argmax(1)


class Sampling(Greedy):
    def __init__(self, limits: Tensor, config: TransformerConfig, options: SearchOptions) -> None:
        super().__init__(limits, config, options)
        # Drawn now, so that no sentence's draws depend on when others end.
        device = limits.device if options.generator is None else options.generator.device
        self._draws = 1 - torch.rand(self.output.shape, generator=options.generator, device=device).to(limits.device)

    def shrink(self, keep: Keep) -> None:
        super().shrink(keep)
        self._draws = keep(self._draws)

    def _pick(self, logits: Tensor) -> Tensor:
        options, vocabulary, order = self._options, logits.shape[1], None
        if options.top_k is not None or options.top_p < 1:
            logits, order = logits.topk(min(options.top_k or vocabulary, vocabulary))
        logits = logits.to(at_least_fp32(logits.dtype))
        mass = ((logits - logits.amax(1, keepdim=True)) / options.temperature).softmax(1).cumsum(1)
        total = mass[:, -1:]
        if options.top_p < 1:  # the fewest tokens that reach it
            total = mass.gather(1, _first_to_reach(mass, total * options.top_p))
        picked = _first_to_reach(mass, total * self._draws.index_select(1, self._length))
        return (picked if order is None else order.gather(1, picked))[:, 0]


def _first_to_reach(mass: Tensor, level: Tensor) -> Tensor:
    return torch.searchsorted(mass, level).clamp(max=mass.shape[1] - 1)


class BeamSearch(Search):
    """Keeps the likeliest unfinished prefixes as beams, and in `output` the best finished sentence so far."""

    def __init__(self, limits: Tensor, config: TransformerConfig, options: SearchOptions) -> None:
        super().__init__(limits, config, options)
        self._scores = torch.full((len(limits), options.num_beams), -math.inf, device=limits.device)
        self._scores[:, 0] = 0  # all beams start alike, so one stands for them
        self._prefixes = self.output[:, None].repeat(1, options.num_beams, 1)
        self._best = torch.full_like(self._scores[:, 0], -math.inf)
        self._finished = torch.zeros_like(limits)

    def shrink(self, keep: Keep) -> None:
        super().shrink(keep)
        state = self._scores, self._prefixes, self._best, self._finished
        self._scores, self._prefixes, self._best, self._finished = map(keep, state)

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        beams = self._options.num_beams
        # At most half of these candidates end the sentence, so enough go on.
        scores, parents, tokens = beam_step(logits, self._scores, 2 * beams, banned=self._banned_tokens())
        prefixes = self._prefixes.take_along_dim(parents[:, :, None], 1).index_copy_(2, self._length, tokens[..., None])
        self._length += 1
        ends = (tokens == self._config.eos_id) | (self._length >= self._limits[:, None])
        self._keep_best(scores[:, :beams], prefixes, ends[:, :beams])

        going_on = ends.byte().argsort(dim=1, stable=True)[:, :beams]
        self._scores.copy_(scores.gather(1, going_on))
        self._prefixes.copy_(prefixes.take_along_dim(going_on[:, :, None], 1))
        self.active &= (self._length < self._limits) & self._may_improve()
        return tokens.gather(1, going_on), parents.gather(1, going_on)

    def _penalised(self, scores: Tensor, lengths: Tensor) -> Tensor:
        return scores / lengths.float() ** self._options.length_penalty

    def _keep_best(self, scores: Tensor, prefixes: Tensor, ends: Tensor) -> None:
        ends = ends & (scores != -math.inf)
        self._finished += ends.sum(1)
        score, index = torch.where(ends, self._penalised(scores, self._length), -math.inf).max(1)
        better = self.active & ~(score <= self._best)
        torch.where(better, score, self._best, out=self._best)
        torch.where(
            better[:, None], prefixes.take_along_dim(index[:, None, None], 1)[:, 0], self.output, out=self.output
        )

    def _may_improve(self) -> Tensor:
        """Whether the leading beam could still win, at the length that favours it most.

        Once as many sentences have finished as there are beams, it must lead as it stands. Otherwise the search
        would run on to the limit, where the penalty rewards any cheap repetition.
        """
        lengths = self._length
        if self._options.length_penalty > 0:
            lengths = torch.where(self._finished < self._options.num_beams, self._limits, lengths)
        return self._penalised(self._scores[:, 0], lengths) > self._best
