"""The middle of the fused attention block: Q, K and V, RoPE and attention, forward and backward."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fusedformer.kernels.calls import Linear
from fusedformer.ops import rotary
from fusedformer.ops.attn import Inputs, Options, Wanted, attention_backward, attention_forward, unstack
from fusedformer.ops.blocks.stacks import Gradients, Stack, Tensors
from fusedformer.ops.projections import as_rows, linear, matmul

_OPTIONAL_INPUTS = tuple(name for name in Inputs._fields if name not in ("q", "k", "v", "seed"))
_TRAINABLE_OPTIONS = tuple(name for name in Wanted._fields if name in _OPTIONAL_INPUTS)
ROPE_INPUTS = "cos", "sin", "q_norm.weight", "k_norm.weight"


def split_heads(projected: Tensor, tokens: Sequence[int], head_size: int) -> Tensor:
    """A view as [T, heads, D] or [B, heads, L, D], where `tokens` is (T,) or (B, L)."""
    heads = projected.view(*tokens, projected.shape[-1] // head_size, head_size)
    return heads if len(tokens) == 1 else heads.transpose(1, 2)


def _merge_heads(heads: Tensor) -> Tensor:
    """[tokens, heads * D]"""
    width = heads.shape[1] * heads.shape[-1]
    return (heads if heads.dim() == 3 else heads.transpose(1, 2)).reshape(-1, width)


class AttentionCore(NamedTuple):
    stacks: tuple[Stack, ...]  # Q, K and V together, or Q and then the memory's K and V
    options: Options
    rope: rotary.RopeOptions | None
    head_size: int
    tokens: Sequence[int]
    memory_tokens: Sequence[int]

    def forward(
        self, rows: Tensor, weights: dict[str, list[Linear]], tensors: Tensors, saved: Tensors | None
    ) -> Tensor:
        kept = {name: tensors[name] for name in _OPTIONAL_INPUTS if name in tensors}
        inputs: Tensors = dict(kept, k=None, v=None, seed=tensors["seed"] if self.options.dropout_p else None)
        inputs["q"] = split_heads(linear(rows, *weights[self.stacks[0].name][0]), self.tokens, self.head_size)
        if len(self.stacks) == 2:
            memory = kept["memory"] = as_rows(tensors["memory"])
            projected = linear(memory, *weights[self.stacks[1].name][0])
            inputs["k"] = split_heads(projected, self.memory_tokens, self.head_size)
        if self.rope is not None:
            kept |= {name: tensors.get(name) for name in ROPE_INPUTS}
            if self.rope.q_eps is not None or self.rope.k_eps is not None:
                kept["unnormed"] = inputs["q"]
            cos, sin, q_weight, k_weight = (kept[name] for name in ROPE_INPUTS)
            inputs["q"] = rotary.rope_forward_stacked(
                inputs["q"], self.options.kv_heads, cos, sin, q_weight, k_weight, self.rope
            )
        out, statistics, _ = attention_forward(Inputs(**inputs), self.options, False)
        if saved is not None:
            saved.update(kept, stacked=inputs["q"], memory_stacked=inputs["k"], attended=out, statistics=statistics)
        return _merge_heads(out)

    def backward(self, grad_branch: Tensor, out: Stack, saved: Tensors, gradients: Gradients) -> Tensor:
        attended, (out_weight,) = saved["attended"], out.saved_weights(saved)
        gradients.of_weights(out, grad_branch, _merge_heads(attended))
        grad_attended = split_heads(matmul(grad_branch, out_weight, out_weight.dtype), self.tokens, self.head_size)

        optional = {name: saved[name] for name in _OPTIONAL_INPUTS if name in saved}
        seed = saved["seed"] if self.options.dropout_p else None
        inputs = Inputs(saved["stacked"], saved["memory_stacked"], None, seed=seed, **optional)
        memory = self.stacks[1] if len(self.stacks) == 2 else None
        wants_memory = memory is not None and gradients.wants_any(("memory", *memory.weights, *memory.biases))
        wanted = Wanted(True, wants_memory, False, **{name: gradients.wants(name) for name in _TRAINABLE_OPTIONS})
        found = attention_backward(inputs, self.options, attended, saved["statistics"], grad_attended, None, wanted)
        gradients.found.update({name: getattr(found, name) for name in _TRAINABLE_OPTIONS})

        assert found.q is not None
        if self.rope is not None:
            self._backward_through_rope(found.q, self.rope, saved, gradients)
        if memory is not None and found.k is not None:
            grad_memory = _merge_heads(found.k)
            gradients.of_weights(memory, grad_memory, saved["memory"])
            gradients.sum_biases(memory, grad_memory)
            if gradients.wants("memory"):
                grad_rows = memory.source_gradient(grad_memory, saved, gradients.dtypes["memory"])
                gradients.found["memory"] = grad_rows.view(*self.memory_tokens, grad_rows.shape[1])
        grad_projected = _merge_heads(found.q)
        gradients.sum_biases(self.stacks[0], grad_projected)
        return grad_projected

    def _backward_through_rope(
        self, grad_stacked: Tensor, options: rotary.RopeOptions, saved: Tensors, gradients: Gradients
    ) -> None:
        grad_q, grad_k, _ = unstack(grad_stacked, None, None, self.options.kv_heads)
        q, k, _ = unstack(saved["unnormed"], None, None, self.options.kv_heads) if "unnormed" in saved else [None] * 3
        cos, sin, q_weight, k_weight = (saved[name] for name in ROPE_INPUTS)
        gradients.found["q_norm.weight"], gradients.found["k_norm.weight"] = rotary.rope_backward_in_place(
            grad_q,
            grad_k,
            q,
            k,
            cos,
            sin,
            q_weight,
            k_weight,
            options,
            gradients.wants("q_norm.weight"),
            gradients.wants("k_norm.weight"),
        )
