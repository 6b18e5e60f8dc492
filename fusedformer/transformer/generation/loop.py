"""The generation loop: read the prompts in one pass, then step until every sentence has ended."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fusedformer.graphs import Graph
from fusedformer.ops.packing import longest, offsets_of
from fusedformer.ops.search import beam_search_step, greedy_step, sampling_step
from fusedformer.ops.torch_path.decoding import DecodingStep
from fusedformer.transformer.batch import Batch
from fusedformer.transformer.context import Attend, Context, inferring
from fusedformer.transformer.embedding import Embedder, position_table
from fusedformer.transformer.generation.cache import Sizes
from fusedformer.transformer.generation.options import Options
from fusedformer.transformer.generation.state import DRAWS_AT_ONCE, State
from fusedformer.transformer.generation.workspace import Workspace, round_up, workspace_for
from fusedformer.transformer.head import logits_of
from fusedformer.transformer.inputs import check_packed
from fusedformer.transformer.packing import Packed
from fusedformer.transformer.positions import rope_for
from fusedformer.transformer.sharding import Ranks

_FIRST_NEW_SLOTS = 48  # the cache then doubles whenever it is full
_SLOTS_WORTH_WASTING = 2**13
_REPLAYS_PER_SYNC = 4
_FEWEST_ROWS_WORTH_A_NEW_GRAPH = 128  # below that, a step's time hardly depends on its rows


def generate(model: Any, inputs: Batch, options: Options) -> Tensor:
    """[B, L] new tokens for each of `inputs`: sources if the model has an encoder, and otherwise prompts."""
    config, device, has_encoder = model.config, inputs.values.device, hasattr(model, "encoder")
    offsets, name = inputs.offsets.cpu(), "source" if has_encoder else "prompt"  # all planning is on the host
    if not inputs.offsets.is_cpu:
        check_packed(type(model).__name__, name, Packed(inputs.values, offsets, inputs.max_length))
    lengths = offsets.diff().long()
    prompt_lengths = torch.ones_like(lengths) if has_encoder else lengths
    if not prompt_lengths.all():
        raise ValueError(f"{type(model).__name__}: a prompt is empty; start it with bos_id")
    limits, ranks = options.limits(lengths, prompt_lengths, config), Ranks(model.decoder)
    pieces: list[tuple[Tensor, Tensor]] = []  # (sentences, their tokens)

    with inferring(model):
        for chosen in _groups(lengths + limits.clamp(max=2 * lengths + _FIRST_NEW_SLOTS), ranks):
            group = _select(inputs, lengths, chosen)
            encoded = None
            if has_encoder:
                encoded = model.encoder(Embedder(model, dropout=False).source(group), Context(group, dropout=False))
            with workspace_for(model, options) as workspace:
                decoding = Decoding(
                    model, workspace, options, chosen.nonzero()[:, 0], prompt_lengths[chosen], limits[chosen]
                )
                decoding.start(group, encoded)
                pieces += decoding.finish(ranks)

    width = max((tokens.shape[1] for _, tokens in pieces), default=0)
    output = torch.full((inputs.size, width), config.pad_id, device=device)
    for sentences, tokens in pieces:
        output[sentences.to(device, non_blocking=True), : tokens.shape[1]] = tokens
    return output[:, : longest((output != config.pad_id).sum(1))].contiguous()


def _groups(sizes: Tensor, ranks: Ranks) -> Iterator[Tensor]:
    """Masks that part the sentences. A cache gives each the room of its longest, so a few long ones go apart."""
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
    """The chosen sequences, with no unused rows. `lengths` and `chosen` are on the CPU, so this waits for no GPU."""
    values, device = inputs.values[: int(lengths.sum())], inputs.values.device
    if not chosen.all():
        values = values[chosen.repeat_interleave(lengths).nonzero()[:, 0].to(device, non_blocking=True)]
    lengths = lengths[chosen]
    return Batch(Packed(values, offsets_of(lengths).to(device, non_blocking=True), longest(lengths)))


def check_finite(logits: Tensor) -> None:
    """An argmax would turn NaN into an ordinary token."""
    if not logits.isfinite().all():
        raise ValueError("generate: the logits are not finite; the weights or the input hold NaN or infinity")


class Decoding:
    """The search for some sentences. Those that go on are gathered at the front of the state, and steps serve that.

    Args:
        sentences, prompt_lengths, limits: on the CPU, with each sentence's place in the caller's batch first.
    """

    def __init__(
        self,
        model: Any,
        workspace: Workspace,
        options: Options,
        sentences: Tensor,
        prompt_lengths: Tensor,
        limits: Tensor,
    ) -> None:
        self._model, self._workspace, self._options = model, workspace, options
        self._decoder, self._device = workspace.cast_decoder or model.decoder, workspace.banned.device
        self._sentences, self._prompt_lengths, self._limits = sentences, prompt_lengths, limits
        self._at_front = torch.arange(len(sentences), device="cpu")  # which of them the state holds, in its order
        self._longest_prompt, self._most_steps = longest(prompt_lengths), longest(limits)
        self._most_slots = longest(prompt_lengths + (limits - 1).clamp(min=0))
        self._steps = 0
        self._pieces: list[tuple[Tensor, Tensor]] = []

    def start(self, inputs: Batch, encoded: Any) -> None:
        """The first step reads whole prompts, for one beam, into the cache. After an encoder, a prompt is `bos_id`."""
        config, count, beams = self._model.config, inputs.size, self._options.num_beams
        sources, prompts = (None, inputs) if encoded is None else (inputs, self._start_tokens(count))
        slots = max(min(self._most_slots, self._longest_prompt + _FIRST_NEW_SLOTS), 1)
        sizes = Sizes(count, beams, slots, 0 if sources is None else max(sources.max_length, 1))
        self._buffers = self._workspace.buffers(self._model, sizes, self._options)
        state = self._buffers.state.first(count)
        lengths = self._prompt_lengths[:, None]
        state.search.positions.copy_((lengths - 1).to(self._device, non_blocking=True))
        state.search.lengths.copy_((lengths * (self._limits[:, None] > 0)).to(self._device, non_blocking=True))
        state.search.limits.copy_(self._limits, non_blocking=True)
        if sources is not None:
            state.cache.source_lengths.copy_(sources.lengths())
        self._workspace.banned[config.pad_id].fill_(True)
        self._view(self._buffers.state.sizes.sentences)

        self._prepare_step()
        weights = self._workspace.cpu_weights
        if weights is not None and sources is not None:
            memories = [encoded[index] for index in config.attended_layers(len(weights.layers))]
            last = self._decode_on_cpu(state.cache.first_cpu_step(weights, sources, memories), prompts)
        else:
            hidden = self._decode(prompts, state.cache.for_prompts(prompts, sources), sources, encoded)
            last = hidden if sources is not None else hidden.index_select(0, prompts.offsets[1:] - 1)
        self._choose(self._logits(last).unsqueeze(1).expand(-1, beams, -1), state)
        self._steps = 1

    def finish(self, ranks: Ranks) -> list[tuple[Tensor, Tensor]]:
        """Step to the end. Returns pairs of sentences' places in the caller's batch, and their tokens."""
        graphed = self._workspace.graphed
        while ranks.any(self._goes_on(ranks)):
            self._prepare_step()
            if graphed:
                self._buffers.graphs.setdefault(self._front.sizes.sentences, Graph(self._device)).run(self._step)
            else:
                self._step()
            self._steps += 1
        self._collect(torch.arange(len(self._at_front), device="cpu"))
        check_finite(self._buffers.state.search.checksum)
        return self._pieces

    def _step(self) -> None:
        """Reads and changes nothing but the state."""
        batch, (sentences, beams) = self._next_tokens, self._front.search.tokens.shape
        on_cpu = self._workspace.cpu_weights is not None
        hidden = self._decode_on_cpu(self._cpu_step, batch) if on_cpu else self._decode(batch, self._attend)
        logits = self._logits(hidden)
        self._choose(logits.view(sentences, beams, logits.shape[1]), self._front)

    def _decode(self, batch: Batch, attend: list[Attend], sources: Batch | None = None, encoded: Any = None) -> Tensor:
        x = Embedder(self._model, dropout=False).target(batch)
        return self._decoder(x, Context(batch, sources, dropout=False), encoded, attend=attend)[-1]

    def _decode_on_cpu(self, step: DecodingStep, batch: Batch) -> Tensor:
        like = self._model.embedding.weight
        table, rope = position_table(self._decoder, batch, like), rope_for(self._model.config, batch, like)
        return step(batch.values, batch.positions(), table, rope)

    def _logits(self, hidden: Tensor) -> Tensor:
        cast = self._workspace.cast_output_weight
        return logits_of(hidden, self._model.embedding.weight if cast is None else cast)

    def _choose(self, logits: Tensor, state: State) -> None:
        options, banned, eos_id = self._options, self._workspace.banned, self._model.config.eos_id
        if options.num_beams > 1:
            beam_search_step(logits, banned, state.search, state.beams, eos_id, float(options.length_penalty))
        elif options.do_sample:
            shaping = options.temperature, options.top_k, options.top_p
            sampling_step(logits.squeeze(1), banned, state.search, eos_id, state.sampling.draws, *shaping)
        else:
            greedy_step(logits.squeeze(1), banned, state.search, eos_id)

    def _start_tokens(self, count: int) -> Batch:
        tokens = torch.full((count,), self._model.config.bos_id, device=self._device)
        return self._one_token_each(tokens, torch.zeros_like(tokens), 1)

    def _one_token_each(self, tokens: Tensor, positions: Tensor, slots: int) -> Batch:
        offsets = torch.arange(len(tokens) + 1, dtype=torch.int32, device=self._device)
        return Batch(Packed(tokens, offsets, slots), positions=positions)

    def _view(self, count: int) -> None:
        """Make the views through which a step serves the first `count` sentences."""
        self._front = front = self._buffers.state.first(count)
        search = front.search
        ancestors = front.beams.ancestors.flatten(0, 1) if self._options.num_beams > 1 else None
        self._next_tokens = self._one_token_each(search.tokens.view(-1), search.positions.view(-1), front.sizes.slots)
        if self._workspace.cpu_weights is None:
            self._attend = front.cache.for_steps(search.lengths.view(-1), ancestors)
        else:
            self._cpu_step = front.cache.cpu_step(self._workspace.cpu_weights, search.lengths.view(-1), ancestors)

    def _prepare_step(self) -> None:
        """What depends on the step's number, and so cannot be part of a graph."""
        options, slots = self._options, self._front.sizes.slots
        if self._steps in (0, options.min_new_tokens):
            self._workspace.banned[self._model.config.eos_id].fill_(self._steps < options.min_new_tokens)
        if slots < min(self._longest_prompt + self._steps + 1, self._most_slots):
            self._grow(min(2 * slots, self._most_slots))
        if options.do_sample and self._steps % DRAWS_AT_ONCE == 0:
            # For every sentence, so that no sentence's draws depend on when others end.
            device = self._device if options.generator is None else options.generator.device
            shape = len(self._sentences), DRAWS_AT_ONCE
            draws = 1 - torch.rand(shape, generator=options.generator, dtype=torch.float32, device=device)
            self._front.sampling.draws[: len(self._at_front)].copy_(draws[self._at_front.to(device, non_blocking=True)])

    def _grow(self, slots: int) -> None:
        check_finite(self._buffers.state.search.checksum)
        self._buffers = self._workspace.buffers(self._model, self._front.sizes._replace(slots=slots), self._options)
        self._buffers.state.copy_from(self._front)
        self._view(self._buffers.state.sizes.sentences)

    def _goes_on(self, ranks: Ranks) -> bool:
        """Whether a sentence may need another step. Drops those that have ended, where that saves time."""
        graphed, can_end = self._workspace.graphed, self._steps >= self._options.min_new_tokens
        if self._steps >= self._most_steps and not ranks.share:
            return False
        if not can_end or (graphed and self._steps % _REPLAYS_PER_SYNC):
            return True
        active = [length > 0 for length in self._front.search.lengths[: len(self._at_front), 0].tolist()]
        served, alive = self._front.sizes.sentences, sum(active)
        if not (alive or ranks.share):
            return False
        kept = round_up(alive) if graphed else alive
        saved_rows = (served - kept) * self._options.num_beams
        if saved_rows and (not graphed or (2 * kept <= served and saved_rows >= _FEWEST_ROWS_WORTH_A_NEW_GRAPH)):
            self._gather(active)
            self._view(kept)
        return alive > 0

    def _gather(self, active: list[bool]) -> None:
        """Ended sentences near the front are overwritten by live ones from the back, so that little is copied."""
        alive = sum(active)
        ended = [index for index, goes_on in enumerate(active) if not goes_on]
        self._collect(torch.tensor(ended, dtype=torch.int64, device="cpu"))
        holes = [index for index in ended if index < alive]
        movers = [index for index in range(alive, len(active)) if active[index]]
        if holes:
            moves = torch.tensor([movers, holes], device="cpu")
            origins, places = moves.to(self._device, non_blocking=True)
            self._front.move(origins, places, self._longest_prompt + self._steps - 1)
            self._at_front[moves[1]] = self._at_front[moves[0]]
        self._front.search.lengths[alive:].zero_()
        self._at_front = self._at_front[:alive]

    def _collect(self, places: Tensor) -> None:
        tokens = self._front.search.output[:, : self._steps].index_select(0, places.to(self._device, non_blocking=True))
        self._pieces.append((self._sentences[self._at_front[places]], tokens))
