"""The three ways to run a decoding step: through the modules, as a CUDA graph of that, or on the CPU's short path."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from fusedformer.graphs import Graph
from fusedformer.transformer.batch import Batch
from fusedformer.transformer.context import Attend, Context, Outputs
from fusedformer.transformer.embedding import Embedder, position_table
from fusedformer.transformer.generation.cache import KVCache
from fusedformer.transformer.generation.cpu_decoder import CpuDecoder, CpuStep
from fusedformer.transformer.generation.workspace import Workspace, round_up
from fusedformer.transformer.head import logits_of
from fusedformer.transformer.positions import rope_for

if TYPE_CHECKING:
    from fusedformer.transformer.model import WithDecoder

_FEWEST_ROWS_WORTH_A_NEW_GRAPH = 128  # below that, a step's time hardly depends on its rows

Decode = Callable[[Batch], Tensor]  # from one token for each beam to the last layer's output


def steps_for(model: "WithDecoder", workspace: Workspace) -> "EagerSteps":
    if workspace.is_graphed:
        return GraphedSteps(model, workspace)
    if workspace.suits_cpu_decoder:
        return CpuSteps(model, workspace)
    return EagerSteps(model, workspace)


class EagerSteps:
    """Calls the decoder's modules, with functions in the place of attention that write and read the cache."""

    steps_per_sync = 1  # how often the host looks which sentences have ended

    def __init__(self, model: "WithDecoder", workspace: Workspace) -> None:
        self._model = model
        self._decoder = workspace.cast_decoder or model.decoder
        self._cast_output_weight = workspace.cast_output_weight

    def read_prompts(self, cache: KVCache, prompts: Batch, sources: Batch | None, encoded: Outputs | None) -> Tensor:
        """Fill the cache, and return the last layer's output at the end of each prompt."""
        hidden = self._decode(prompts, cache.for_prompts(prompts, sources), sources, encoded)
        return hidden if sources is not None else hidden.index_select(0, prompts.offsets[1:] - 1)

    def decoder_for(self, cache: KVCache, lengths: Tensor, ancestors: Tensor | None) -> Decode:
        attend = cache.for_steps(lengths, ancestors)
        return lambda tokens: self._decode(tokens, attend, None, None)

    def logits(self, hidden: Tensor) -> Tensor:
        weight = self._cast_output_weight
        return logits_of(hidden, self._model.embedding.weight if weight is None else weight)

    def run(self, step: Callable[[], None], graphs: dict[int, Graph], sentences: int) -> None:
        """`graphs` are those kept with the state that `step` works on, of which it serves so many sentences."""
        step()

    def sentences_to_serve(self, served: int, alive: int, beams: int) -> int:
        """Return how many sentences the next steps should serve, now that only some are alive."""
        return alive

    def _decode(self, batch: Batch, attend: list[Attend], sources: Batch | None, encoded: Outputs | None) -> Tensor:
        x = Embedder(self._model, dropout=False).target(batch)
        return self._decoder(x, Context(batch, sources, dropout=False), encoded, attend=attend)[-1]


class GraphedSteps(EagerSteps):
    steps_per_sync = 4

    def run(self, step: Callable[[], None], graphs: dict[int, Graph], sentences: int) -> None:
        if sentences not in graphs:
            graphs[sentences] = Graph(self._model.embedding.weight.device)
        graphs[sentences].run(step)

    def sentences_to_serve(self, served: int, alive: int, beams: int) -> int:
        fewer = round_up(alive)
        is_worth_a_graph = 2 * fewer <= served and (served - fewer) * beams >= _FEWEST_ROWS_WORTH_A_NEW_GRAPH
        return fewer if is_worth_a_graph else served


class CpuSteps(EagerSteps):
    def __init__(self, model: "WithDecoder", workspace: Workspace) -> None:
        super().__init__(model, workspace)
        self._cpu_decoder = CpuDecoder(self._decoder, model.embedding.weight)

    def read_prompts(self, cache: KVCache, prompts: Batch, sources: Batch | None, encoded: Outputs | None) -> Tensor:
        if sources is None or encoded is None:  # whole prompts are work enough to repay the modules' overhead
            return super().read_prompts(cache, prompts, sources, encoded)
        memories = [encoded[index] for index in self._model.config.attended_layers(len(self._decoder.layers))]
        return self._decode_on_cpu(cache.first_cpu_step(self._cpu_decoder, sources, memories), prompts)

    def decoder_for(self, cache: KVCache, lengths: Tensor, ancestors: Tensor | None) -> Decode:
        step = cache.cpu_step(self._cpu_decoder, lengths, ancestors)
        return lambda tokens: self._decode_on_cpu(step, tokens)

    def _decode_on_cpu(self, step: CpuStep, batch: Batch) -> Tensor:
        like = self._model.embedding.weight
        table = position_table(self._decoder, batch, like)
        return step(batch.values, batch.positions(), table, rope_for(self._model.config, batch, like))
