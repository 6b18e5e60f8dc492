"""The attention sublayer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedformer.ops import rotary
from fusedformer.ops.attn import LARGEST_HEAD, unstack
from fusedformer.ops.blocks import projection
from fusedformer.ops.blocks.attention_batch import OP, AttentionBatch, Heads
from fusedformer.ops.blocks.fused import residual as fused_residual
from fusedformer.ops.blocks.fused.attention import ATTENTION, FusedAttention, split_heads
from fusedformer.ops.blocks.fused.function import Fused, run_fused
from fusedformer.ops.blocks.projection import (
    Projection,
    ProjectionLike,
    check_dtype,
    check_projection,
    project,
    project_each,
)
from fusedformer.ops.blocks.residual import Residual, check_norm_like, rate_of
from fusedformer.ops.blocks.sublayer import Checked, Sublayer
from fusedformer.ops.dropout import seed_for
from fusedformer.ops.norm import NormLike, Result, normalise
from fusedformer.ops.support.backends import use_kernels
from fusedformer.ops.support.checks import check_constant, check_integer, check_probability, check_tensor
from fusedformer.ops.support.precision import cast, matmul_dtype
from fusedformer.ops.support.trees import flatten

_PROJECTION_NAMES = {1: ("qkv",), 2: ("q", "kv"), 3: ("q", "k", "v")}


class AttentionSublayer(Sublayer):
    """`post_norm(dropout(out(attention(qkv(pre_norm(x))))) + residual)`. The arguments are `ff.attention_block`'s.

    `qkv` holds one projection, or (q, kv), or (q, k, v). It may be (q, None) for a batch that has `attend`.
    """

    op = OP

    def __init__(
        self,
        qkv: Sequence[ProjectionLike | None],
        out: ProjectionLike,
        num_heads: int,
        num_kv_heads: int,
        residual: Residual,
        *,
        scale: float | None = None,
        attention_dropout_p: float = 0.0,
        q_norm: NormLike | None = None,
        k_norm: NormLike | None = None,
        rope_interleaved: bool = False,
    ) -> None:
        super().__init__(residual)
        check_integer(OP, "num_heads", num_heads, 1)
        check_integer(OP, "num_kv_heads", num_kv_heads, 1)
        if num_heads % num_kv_heads:
            raise ValueError(f"{OP}: num_kv_heads is {num_kv_heads}, which does not divide num_heads, {num_heads}")
        if len(qkv) not in _PROJECTION_NAMES:
            raise ValueError(f"{OP}: qkv must be one projection, two or three")
        for name, each in zip(_PROJECTION_NAMES[len(qkv)], qkv, strict=True):
            if each is None and name != "kv":
                raise TypeError(f"{OP}: {name} must be an ff.Linear or a module, not NoneType")
        check_constant(OP, "scale", scale)
        check_probability(OP, "attention_dropout_p", attention_dropout_p)
        self.qkv = tuple(qkv)
        self.out = out
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.scale = scale
        self.attention_dropout_p = attention_dropout_p
        self.q_norm = q_norm
        self.k_norm = k_norm
        self.rope_interleaved = rope_interleaved

    def run(
        self, x: Tensor, batch: AttentionBatch, residual: Tensor | None = None, seed: Tensor | None = None
    ) -> Result:
        """`residual` is by default `x`. Without a `seed` for the kernels' dropout masks, one is drawn."""
        if use_kernels(OP, x):
            fused = self.fused(x, batch, residual)
            if fused is not None:
                return self._fused_result(*run_fused([fused], x, residual, [seed]))
            seed = seed_for(rate_of(self.residual.dropout) or self.attention_dropout_p, x, seed)
        dtype = self._checked_for(x, residual, _checked_memory_width(batch.memory, x)).dtype
        return self._composed_result(self._compose(x, batch, dtype, seed), x, residual, seed)

    def fused(self, x: Tensor, batch: AttentionBatch, residual: Tensor | None) -> Fused | None:
        """Return the sublayer as the fused Function takes it, or None if it has to be composed."""
        checked = self._checked_for(x, residual, _checked_memory_width(batch.memory, x))
        has_norms = self.q_norm is not None or self.k_norm is not None
        if checked.fused is None or (has_norms and batch.rope is None):  # only RoPE's kernel applies those norms
            return None
        fused_batch = batch.fused(x, self._heads(checked.head_size), checked.dtype)
        if fused_batch is None:
            return None
        structure = checked.fused.structure, fused_batch.structure
        tensors = checked.fused.tensors + fused_batch.tensors
        has_dropout = bool(self.residual.dropout or self.attention_dropout_p)
        return Fused(ATTENTION, checked.dtype, structure, tensors, has_dropout, checked.lora_dropouts, batch.memory)

    def _heads(self, head_size: int) -> Heads:
        return Heads(self.num_heads, self.num_kv_heads, head_size, self.scale, self.attention_dropout_p)

    def _named_projections(self) -> list[tuple[str, ProjectionLike]]:
        names = _PROJECTION_NAMES[len(self.qkv)]
        return [(name, each) for name, each in zip(names, self.qkv, strict=True) if each is not None]

    def _head_count(self, name: str) -> int:
        """Return how many heads the projection with this name gives."""
        return sum([self.num_heads if letter == "q" else self.num_kv_heads for letter in name])

    def _checked_head_size(self, widths: Sequence[int]) -> int:
        """Check the projections' output widths, and return the head size. Only the values' may be another."""
        head_size = 0
        for name, width in zip(_PROJECTION_NAMES[len(self.qkv)], widths, strict=False):
            count = self._head_count(name)
            head_size = head_size or width // count
            if width == 0 or width % count:
                raise ValueError(f"{OP}: {name} has {width} outputs, which are not {count} heads")
            if name != "v" and width != count * head_size:
                raise ValueError(f"{OP}: {name} has {width} outputs, which are not {count} heads of size {head_size}")
        return head_size

    def _check(self, x: Tensor, dtype: torch.dtype, memory_width: int | None) -> None:
        if memory_width is not None and len(self.qkv) == 1:
            raise ValueError(f"{OP}: qkv must be (q, kv) or (q, k, v), since memory is given")
        width = x.shape[-1]
        for name, each in self._named_projections():
            check_projection(OP, name, each, x, width if name == "q" or memory_width is None else memory_width)
            check_dtype(OP, name, each, dtype)
        check_projection(OP, "out", self.out, x, "heads * head size", width)
        check_dtype(OP, "out", self.out, dtype)

    def _work_out(self, x: Tensor, dtype: torch.dtype, is_cross: bool) -> Checked:
        projections = projection.as_fused((*self.qkv, self.out), dtype)
        residual = fused_residual.as_fused(self.residual)
        if projections is None or residual is None:
            return Checked(dtype)
        *qkv, out = projections
        head_size = self._checked_head_size([each.out_features for each in qkv])
        values_match = len(qkv) < 3 or qkv[1].out_features == qkv[2].out_features
        if head_size > LARGEST_HEAD or not values_match or out.in_features != self.num_heads * head_size:
            return Checked(dtype)
        if not rotary.is_fusable(self.q_norm) or not rotary.is_fusable(self.k_norm):
            return Checked(dtype)

        rotary.check_norms(OP, head_size, x.device, self.q_norm, self.k_norm)
        q_weight, k_weight, rope = rotary.kernel_arguments(self.q_norm, self.k_norm, self.rope_interleaved)
        of_x, of_memory = (qkv[:1], qkv[1:]) if is_cross else (qkv, [])
        block = FusedAttention(tuple(of_x), tuple(of_memory), out, head_size, q_weight, k_weight, rope, residual)
        return Checked(dtype, flatten(block), projection.count_lora_dropouts(projections), head_size)

    def _compose(self, x: Tensor, batch: AttentionBatch, dtype: torch.dtype, seed: Tensor | None) -> Tensor:
        """Return the output projection's result, from the single ops."""
        batch.check_layout(x.shape, self._heads(0))
        if self.qkv[-1] is None and batch.attend is None:
            raise TypeError(f"{OP}: kv must be an ff.Linear or a module, not NoneType")
        q, k, v = self._project_heads(self.residual.branch_input(x, dtype), batch.memory, dtype)

        has_norms = self.q_norm is not None or self.k_norm is not None
        if (batch.rope is not None or has_norms or batch.attend is not None) and self.qkv[-1] is not None:
            q, k, v = unstack(q, k, v, self.num_kv_heads)
        if batch.rope is not None:
            if k is None:
                raise TypeError(f"{OP}: rope needs keys to rotate, but qkv is (q, None)")
            q, k = rotary.rope(
                q, k, *batch.rope, interleaved=self.rope_interleaved, q_norm=self.q_norm, k_norm=self.k_norm
            )
        elif has_norms:
            q = _normed("q_norm", q, self.q_norm)
            k = None if k is None else _normed("k_norm", k, self.k_norm)

        if batch.attend is None:
            attended = batch.attention(
                q, k, v, scale=self.scale, dropout_p=self.attention_dropout_p, kv_heads=self.num_kv_heads, seed=seed
            )
        else:
            attended = batch.attend(q, k, v)
        attended = (attended if attended.dim() == 3 else attended.transpose(1, 2)).flatten(-2)
        if isinstance(self.out, Projection) and self.out.in_features != attended.shape[-1]:
            check_projection(OP, "out", self.out, x, attended.shape[-1], x.shape[-1])
        return project(self.out, attended)

    def _project_heads(
        self, x: Tensor, memory: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return q, k and v, side by side as they were projected (see `Inputs`)."""
        named = self._named_projections()
        projections = [each for _, each in named]
        if memory is None:
            projected = project_each(projections, x)
        else:
            projected = [project(projections[0], x), *project_each(projections[1:], memory)]
        self._checked_head_size([each.shape[-1] for each in projected])
        heads = [
            split_heads(cast(each, dtype), each.shape[:-1], each.shape[-1] // self._head_count(name))
            for (name, _), each in zip(named, projected, strict=True)
        ]
        k = heads[1] if len(heads) > 1 else None
        v = heads[2] if len(heads) > 2 else None
        return heads[0], k, v


def _checked_memory_width(memory: Tensor | None, x: Tensor) -> int | None:
    if memory is None:
        return None
    check_tensor(OP, "memory", memory, shape=(*x.shape[:-2], "keys", "width"), device=x.device)
    if memory.dtype != x.dtype and matmul_dtype(memory) != matmul_dtype(x):
        raise TypeError(f"{OP}: memory has dtype {memory.dtype}, expected {matmul_dtype(x)}")
    return memory.shape[-1]


def _normed(name: str, heads: Tensor, norm: NormLike | None) -> Tensor:
    if norm is None:
        return heads
    check_norm_like(OP, name, norm, heads)
    return cast(normalise(OP, norm, heads), heads.dtype)
