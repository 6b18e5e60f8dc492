"""The generation loop: read the prompts in one pass, then step until every sentence has ended."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fusedformer.ops.next_token import beam_search_step, greedy_step, sampling_step
from fusedformer.ops.packing import longest, offsets_of
from fusedformer.transformer.batch import Batch
from fusedformer.transformer.context import Context, Outputs, inferring
from fusedformer.transformer.embedding import Embedder
from fusedformer.transformer.generation.cache import Sizes
from fusedformer.transformer.generation.options import Options
from fusedformer.transformer.generation.state import DRAWS_AT_ONCE, State
from fusedformer.transformer.generation.steps import Decode, steps_for
from fusedformer.transformer.generation.workspace import Workspace, workspace_for
from fusedformer.transformer.inputs import check_packed
from fusedformer.transformer.packing import Packed
from fusedformer.transformer.sharding import Ranks

if TYPE_CHECKING:
    from fusedformer.transformer.model import WithDecoder

_FIRST_NEW_SLOTS = 48  # the cache then doubles whenever it is full
_SLOTS_WORTH_WASTING = 2**13


class Sentences(NamedTuple):
    """What the host knows of some sentences. All planning is done there."""

    places: Tensor  # in the caller's batch
    prompt_lengths: Tensor
    limits: Tensor  # the most new tokens


class Finished(NamedTuple):
    places: Tensor  # in the caller's batch
    tokens: Tensor


def generate(model: "WithDecoder", inputs: Batch, options: Options) -> Tensor:
    """Return [B, L] new tokens for each of `inputs`: sources if the model has an encoder, and otherwise prompts."""
    config = model.config
    device = inputs.values.device
    encoder = getattr(model, "encoder", None)
    offsets = inputs.offsets.cpu()
    if not inputs.offsets.is_cpu:
        name = "prompt" if encoder is None else "source"
        check_packed(type(model).__name__, name, Packed(inputs.values, offsets, inputs.max_length))
    lengths = offsets.diff().long()
    prompt_lengths = lengths if encoder is None else torch.ones_like(lengths)
    if not prompt_lengths.all():
        raise ValueError(f"{type(model).__name__}: a prompt is empty; start it with bos_id")
    limits = options.limits(lengths, prompt_lengths, config)
    ranks = Ranks(model.decoder)

    finished: list[Finished] = []
    with inferring(model):
        for chosen in _groups(lengths + limits.clamp(max=2 * lengths + _FIRST_NEW_SLOTS), ranks):
            group = _select(inputs, lengths, chosen)
            encoded = None
            if encoder is not None:
                encoded = encoder(Embedder(model, dropout=False).source(group), Context(group, dropout=False))
            sentences = Sentences(chosen.nonzero()[:, 0], prompt_lengths[chosen], limits[chosen])
            with workspace_for(model, options) as workspace:
                finished += Decoding(model, workspace, options, sentences, group, encoded).run(ranks)

    width = max((tokens.shape[1] for _, tokens in finished), default=0)
    output = torch.full((inputs.size, width), config.pad_id, device=device)
    for places, tokens in finished:
        output[places.to(device, non_blocking=True), : tokens.shape[1]] = tokens
    return output[:, : longest((output != config.pad_id).sum(1))].contiguous()


def _groups(sizes: Tensor, ranks: Ranks) -> Iterator[Tensor]:
    """Yield masks that part the sentences. A cache gives each the room of its longest, so long ones go apart."""
    left = torch.ones_like(sizes, dtype=torch.bool)
    if ranks.share:
        yield left
        return
    while len(rest := sizes[left]):
        wasteful = len(rest) * longest(rest) > 4 * int(rest.sum()) + _SLOTS_WORTH_WASTING
        chosen = left & (4 * sizes > longest(rest)) if wasteful else left
        yield chosen
        left = left & ~chosen


def _select(inputs: Batch, lengths: Tensor, chosen: Tensor) -> Batch:
    """Return the chosen sequences, with no unused rows. `lengths` and `chosen` are on the CPU, so nothing waits."""
    values = inputs.values[: int(lengths.sum())]
    device = values.device
    if not chosen.all():
        values = values[chosen.repeat_interleave(lengths).nonzero()[:, 0].to(device, non_blocking=True)]
    lengths = lengths[chosen]
    return Batch(Packed(values, offsets_of(lengths).to(device, non_blocking=True), longest(lengths)))


def check_finite(logits: Tensor) -> None:
    """An argmax would turn NaN into an ordinary token."""
    if not logits.isfinite().all():
        raise ValueError("generate: the logits are not finite; the weights or the input hold NaN or infinity")


def _one_token_each(tokens: Tensor, positions: Tensor, slots: int) -> Batch:
    offsets = torch.arange(len(tokens) + 1, dtype=torch.int32, device=tokens.device)
    return Batch(Packed(tokens, offsets, slots), positions=positions)


class _Front(NamedTuple):
    """The first sentences of the state, which a step serves, and the views through which it does."""

    state: State
    next_tokens: Batch
    decode: Decode


class Decoding:
    """The search for some sentences. Those that go on are gathered at the front of the state, and steps serve that.

    `inputs` are their prompts or, with the encoder's outputs, their sources. After an encoder a prompt is `bos_id`.
    """

    def __init__(
        self,
        model: "WithDecoder",
        workspace: Workspace,
        options: Options,
        sentences: Sentences,
        inputs: Batch,
        encoded: Outputs | None,
    ) -> None:
        self._model = model
        self._workspace = workspace
        self._options = options
        self._sentences = sentences
        self._inputs = inputs
        self._encoded = encoded
        self._steps = steps_for(model, workspace)
        self._device = workspace.banned.device

        self._longest_prompt = longest(sentences.prompt_lengths)
        self._most_steps = longest(sentences.limits)
        self._most_slots = longest(sentences.prompt_lengths + (sentences.limits - 1).clamp(min=0))
        slots = max(min(self._most_slots, self._longest_prompt + _FIRST_NEW_SLOTS), 1)
        source_slots = 0 if encoded is None else max(inputs.max_length, 1)
        self._buffers = workspace.buffers(model, Sizes(inputs.size, options.num_beams, slots, source_slots), options)
        self._start_state()
        self._front = self._first(self._buffers.state.sizes.sentences)
        self._at_front = torch.arange(inputs.size, device="cpu")  # which sentences the state holds, in its order
        self._step_count = 0
        self._finished: list[Finished] = []

    def run(self, ranks: Ranks) -> list[Finished]:
        self._prepare_step()
        self._read_prompts()
        self._step_count = 1
        while ranks.any(self._goes_on(ranks)):
            self._prepare_step()
            self._steps.run(self._step, self._buffers.graphs, self._front.state.sizes.sentences)
            self._step_count += 1
        self._collect(torch.arange(len(self._at_front), device="cpu"))
        check_finite(self._buffers.state.search.checksum)
        return self._finished

    def _start_state(self) -> None:
        state = self._buffers.state.first(self._inputs.size)
        lengths = self._sentences.prompt_lengths[:, None]
        limits = self._sentences.limits
        state.search.positions.copy_((lengths - 1).to(self._device, non_blocking=True))
        state.search.lengths.copy_(torch.where(limits[:, None] > 0, lengths, 0).to(self._device, non_blocking=True))
        state.search.limits.copy_(limits, non_blocking=True)
        if self._encoded is not None:
            state.cache.source_lengths.copy_(self._inputs.lengths())
        self._workspace.banned[self._model.config.pad_id].fill_(True)

    def _first(self, count: int) -> _Front:
        state = self._buffers.state.first(count)
        search = state.search
        ancestors = state.beams.ancestors.flatten(0, 1) if self._options.num_beams > 1 else None
        next_tokens = _one_token_each(search.tokens.view(-1), search.positions.view(-1), state.sizes.slots)
        return _Front(state, next_tokens, self._steps.decoder_for(state.cache, search.lengths.view(-1), ancestors))

    def _read_prompts(self) -> None:
        """The first step reads whole prompts, for one beam, into the cache."""
        state = self._buffers.state.first(self._inputs.size)
        if self._encoded is None:
            hidden = self._steps.read_prompts(state.cache, self._inputs, None, None)
        else:
            tokens = torch.full((self._inputs.size,), self._model.config.bos_id, device=self._device)
            prompts = _one_token_each(tokens, torch.zeros_like(tokens), 1)
            hidden = self._steps.read_prompts(state.cache, prompts, self._inputs, self._encoded)
        self._choose(self._steps.logits(hidden).unsqueeze(1).expand(-1, self._options.num_beams, -1), state)

    def _step(self) -> None:
        """Reads and changes nothing but the state, so it can be a CUDA graph."""
        state, next_tokens, decode = self._front
        logits = self._steps.logits(decode(next_tokens))
        self._choose(logits.view(*state.search.tokens.shape, logits.shape[1]), state)

    def _choose(self, logits: Tensor, state: State) -> None:
        options = self._options
        banned = self._workspace.banned
        eos_id = self._model.config.eos_id
        if options.num_beams > 1:
            beam_search_step(logits, banned, state.search, state.beams, eos_id, float(options.length_penalty))
        elif options.do_sample:
            shaping = options.temperature, options.top_k, options.top_p
            sampling_step(logits.squeeze(1), banned, state.search, eos_id, state.sampling.draws, *shaping)
        else:
            greedy_step(logits.squeeze(1), banned, state.search, eos_id)

    def _prepare_step(self) -> None:
        """What depends on the step's number, and so cannot be part of a graph."""
        options = self._options
        slots = self._front.state.sizes.slots
        if self._step_count in (0, options.min_new_tokens):
            self._workspace.banned[self._model.config.eos_id].fill_(self._step_count < options.min_new_tokens)
        if slots < min(self._longest_prompt + self._step_count + 1, self._most_slots):
            self._grow(min(2 * slots, self._most_slots))
        if options.do_sample and self._step_count % DRAWS_AT_ONCE == 0:
            # For every sentence, so that no sentence's draws depend on when others end.
            device = self._device if options.generator is None else options.generator.device
            shape = self._inputs.size, DRAWS_AT_ONCE
            draws = 1 - torch.rand(shape, generator=options.generator, dtype=torch.float32, device=device)
            at_front = draws[self._at_front.to(device, non_blocking=True)]
            self._front.state.sampling.draws[: len(at_front)].copy_(at_front)

    def _grow(self, slots: int) -> None:
        check_finite(self._buffers.state.search.checksum)
        smaller = self._front.state
        self._buffers = self._workspace.buffers(self._model, smaller.sizes._replace(slots=slots), self._options)
        self._buffers.state.copy_from(smaller)
        self._front = self._first(self._buffers.state.sizes.sentences)

    def _goes_on(self, ranks: Ranks) -> bool:
        """Whether a sentence may need another step. Drops those that have ended, where that saves time."""
        if self._step_count >= self._most_steps and not ranks.share:
            return False
        if self._step_count < self._options.min_new_tokens or self._step_count % self._steps.steps_per_sync:
            return True
        state = self._front.state
        is_alive = [length > 0 for length in state.search.lengths[: len(self._at_front), 0].tolist()]
        alive = sum(is_alive)
        if not (alive or ranks.share):
            return False
        to_serve = self._steps.sentences_to_serve(state.sizes.sentences, alive, self._options.num_beams)
        if to_serve < state.sizes.sentences:
            self._gather(is_alive)
            self._front = self._first(to_serve)
        return alive > 0

    def _gather(self, is_alive: list[bool]) -> None:
        """Ended sentences near the front are overwritten by live ones from the back, so that little is copied."""
        state = self._front.state
        alive = sum(is_alive)
        ended = [index for index, goes_on in enumerate(is_alive) if not goes_on]
        self._collect(torch.tensor(ended, dtype=torch.int64, device="cpu"))
        holes = [index for index in ended if index < alive]
        movers = [index for index in range(alive, len(is_alive)) if is_alive[index]]
        if holes:
            moves = torch.tensor([movers, holes], device="cpu")
            origins, places = moves.to(self._device, non_blocking=True)
            state.move(origins, places, self._longest_prompt + self._step_count - 1)
            self._at_front[moves[1]] = self._at_front[moves[0]]
        state.search.lengths[alive:].zero_()
        self._at_front = self._at_front[:alive]

    def _collect(self, rows: Tensor) -> None:
        """Keep the tokens of the sentences in these rows of the state."""
        output = self._front.state.search.output[:, : self._step_count]
        tokens = output.index_select(0, rows.to(self._device, non_blocking=True))
        self._finished.append(Finished(self._sentences.places[self._at_front[rows]], tokens))
