"""The attention sublayer as one op."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor

from fusedformer.kernels.calls import Linear
from fusedformer.ops import rotary
from fusedformer.ops.attn import Inputs, Options, Sizes, checked_options, for_kernels, unstack
from fusedformer.ops.attn.function import LARGEST_HEAD
from fusedformer.ops.attn.function import attend as run_attention
from fusedformer.ops.blocks.attention_core import ROPE_INPUTS, AttentionCore, split_heads
from fusedformer.ops.blocks.frame import Frame, LinearLike, checked_frame, checked_linear, checked_norm, project
from fusedformer.ops.blocks.function import run_block
from fusedformer.ops.blocks.stacks import Stack, Tensors, add_stack
from fusedformer.ops.dropout import seed_for
from fusedformer.ops.norm import NormLike, normalise
from fusedformer.ops.support.backends import use_kernels
from fusedformer.ops.support.checks import check_integer, check_tensor
from fusedformer.ops.support.modules import read_norm
from fusedformer.ops.support.precision import cast, matmul_dtype

_OP = "attention_block"
_PROJECTION_NAMES = {1: ("qkv",), 2: ("q", "kv"), 3: ("q", "k", "v")}


class _Call(NamedTuple):
    """A call's checked arguments, beyond its frame."""

    projections: dict[str, Any]  # by the names in _PROJECTION_NAMES
    heads: int
    kv_heads: int
    memory: Tensor | None
    rope: tuple[Tensor, Tensor] | None
    interleaved: bool
    q_norm: NormLike | None
    k_norm: NormLike | None
    options: dict[str, Any]  # for `checked_options`

    def checked_options(self, x: Tensor, head_size: int, dtype: torch.dtype) -> tuple[Inputs, Options]:
        keys = x if self.memory is None else self.memory
        batch_size = None if x.dim() == 2 else x.shape[0]
        sizes = Sizes(batch_size, self.heads, self.kv_heads, x.shape[-2], keys.shape[-2], head_size, dtype, x.device)
        return checked_options(_OP, sizes, **self.options)

    def head_counts(self) -> dict[str, int]:
        heads, kv_heads = self.heads, self.kv_heads
        return {"qkv": heads + 2 * kv_heads, "q": heads, "kv": 2 * kv_heads, "k": kv_heads, "v": kv_heads}

    def head_size(self, widths: dict[str, int]) -> int:
        """From the projections' output widths. Only the values' heads may have another size."""
        counts, head_size = self.head_counts(), 0
        for name, width in widths.items():
            head_size = head_size or width // counts[name]
            if width == 0 or width % counts[name] or (name != "v" and width != counts[name] * head_size):
                expected = f"heads of size {head_size}" if width % counts[name] == 0 and width else "heads"
                raise ValueError(f"{_OP}: {name} has {width} outputs, which are not {counts[name]} {expected}")
        return head_size


def _fused(frame: Frame, call: _Call, out: Linear, seed: Tensor | None) -> Any:
    """The block's result, or None if one Function cannot serve this call."""
    x, memory, projections = frame.x, call.memory, call.projections
    widths = {name: projection.weight.shape[0] for name, projection in projections.items()}
    head_size = call.head_size(widths)
    if head_size > LARGEST_HEAD or widths.get("v") != widths.get("k") or out.weight.shape[1] != call.heads * head_size:
        return None

    tensors: Tensors = {}
    rope = None
    if call.rope is not None:
        cos, sin = call.rope
        if memory is not None or not (rotary.is_fusable(call.q_norm) and rotary.is_fusable(call.k_norm)):
            return None
        q_shape = (x.shape[0], call.heads, *x.shape[1:-1], head_size)
        rotary.check_rope(_OP, q_shape, x.device, cos, sin, call.q_norm, call.k_norm)
        if rotary.kernel_obstacle(head_size, cos, sin):
            return None
        q_weight, k_weight, rope = rotary.kernel_arguments(call.q_norm, call.k_norm, call.interleaved)
        tables = zip(ROPE_INPUTS, (cos, sin, q_weight, k_weight), strict=True)
        tensors = {name: tensor for name, tensor in tables if tensor is not None}
    elif call.q_norm is not None or call.k_norm is not None:
        return None

    inputs, options = call.checked_options(x, head_size, frame.dtype)
    inputs, options = for_kernels(inputs, options, (x if memory is None else memory).shape[-2])
    tensors |= {name: tensor for name, tensor in inputs._asdict().items() if tensor is not None}
    if memory is None:
        stacks: tuple[Stack, ...] = (add_stack(tensors, projections, join=True),)
    else:
        tensors["memory"] = memory
        of_memory = {name: projection for name, projection in projections.items() if name != "q"}
        stacks = add_stack(tensors, {"q": projections["q"]}), add_stack(tensors, of_memory, join=True)
    core = AttentionCore(stacks, options, rope, head_size, x.shape[:-1], () if memory is None else memory.shape[:-1])
    return run_block(frame, core, tensors, out, seed)


def _project_all(projections: dict[str, Any], x: Tensor) -> dict[str, Tensor]:
    """The projections of one source: in one matmul, if copying their weights together costs little beside it."""
    layers = list(projections.values())
    if len(layers) == 1 or any(callable(layer) for layer in layers) or _has_few_rows(x):
        return {name: project(layer, x) for name, layer in projections.items()}
    biases = [layer.weight.new_zeros(layer.weight.shape[0]) if layer.bias is None else layer.bias for layer in layers]
    has_bias = any(layer.bias is not None for layer in layers)
    joined = Linear(torch.cat([layer.weight for layer in layers]), torch.cat(biases) if has_bias else None)
    return dict(
        zip(projections, project(joined, x).split([layer.weight.shape[0] for layer in layers], -1), strict=True)
    )


def _has_few_rows(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and math.prod(x.shape[:-1]) < x.shape[-1]


def _compose(frame: Frame, call: _Call, attend: Callable[..., Tensor] | None, seed: Tensor | None) -> Tensor:
    """The output projection's input, from the single ops."""
    x = frame.sublayer_input()
    if call.memory is None:
        projected = _project_all(call.projections, x)
    else:
        of_memory = {name: layer for name, layer in call.projections.items() if name != "q"}
        projected = {"q": project(call.projections["q"], x)} | _project_all(of_memory, call.memory)
    head_size = call.head_size({name: tensor.shape[-1] for name, tensor in projected.items()})
    counts = call.head_counts()
    heads: list[Any] = [
        split_heads(cast(tensor, frame.dtype), tensor.shape[:-1], tensor.shape[-1] // counts[name])
        for name, tensor in projected.items()
    ]
    q, k, v = heads + [None] * (3 - len(heads))  # stacked as they were projected

    is_turned = call.rope is not None or call.q_norm is not None or call.k_norm is not None
    if (is_turned or attend is not None) and (k is not None or "qkv" in projected):
        q, k, v = unstack(q, k, v, call.kv_heads)
    if call.rope is not None:
        q, k = rotary.rope(q, k, *call.rope, interleaved=call.interleaved, q_norm=call.q_norm, k_norm=call.k_norm)
    elif is_turned:
        q, k = _normed("q_norm", q, call.q_norm), _normed("k_norm", k, call.k_norm)

    if attend is None:
        inputs, options = call.checked_options(frame.x, head_size, frame.dtype)
        attended = run_attention(_OP, inputs._replace(q=q, k=k, v=v, seed=seed), options)[0]
    else:
        attended = attend(q, k, v)
    return (attended if attended.dim() == 3 else attended.transpose(1, 2)).flatten(-2)


def _normed(name: str, heads: Any, norm: NormLike | None) -> Any:
    if heads is None or norm is None:
        return heads
    return cast(normalise(_OP, checked_norm(_OP, name, norm, heads), heads), heads.dtype)


def _checked_projections(frame: Frame, qkv: Any, memory: Tensor | None, has_attend: bool) -> dict[str, LinearLike]:
    given = (qkv,) if isinstance(qkv, Linear) or not isinstance(qkv, (tuple, list)) else qkv
    if len(given) not in _PROJECTION_NAMES or (len(given) == 1 and memory is not None):
        forms = "(q, kv) or (q, k, v), since memory is given" if memory is not None else "one projection, two or three"
        raise ValueError(f"{_OP}: qkv must be {forms}")
    width = frame.x.shape[-1]
    key_width = width if memory is None else memory.shape[-1]
    return {
        name: checked_linear(frame, name, projection, width if name == "q" else key_width)
        for name, projection in zip(_PROJECTION_NAMES[len(given)], given, strict=True)
        if not (projection is None and name == "kv" and has_attend)
    }


def _check_memory(frame: Frame, memory: Tensor) -> None:
    x = frame.x
    check_tensor(_OP, "memory", memory, shape=(*x.shape[:-2], "keys", "width"), device=x.device)
    if matmul_dtype(memory) != frame.dtype:
        raise TypeError(f"{_OP}: memory has dtype {memory.dtype}, expected {frame.dtype}")


class _Keywords(TypedDict, total=False):
    num_kv_heads: int | None
    memory: Tensor | None
    cu_seqlens: Tensor | None
    max_seqlen: int | Tensor | None
    memory_cu_seqlens: Tensor | None
    memory_max_seqlen: int | Tensor | None
    rope: tuple[Tensor, Tensor] | None
    rope_interleaved: bool
    q_norm: NormLike | None
    k_norm: NormLike | None
    attend: Callable[..., Tensor] | None
    attention_dropout_p: float
    pre_norm: NormLike | None
    post_norm: NormLike | None
    residual: Tensor | None
    dropout_p: float
    seed: Tensor | None
    causal: bool | str
    key_mask: Tensor | None
    mask: Tensor | None
    bias: Tensor | None
    window: tuple[int | None, int | None] | None
    position_bias: Tensor | None
    sinks: Tensor | None
    softcap: float | None
    scale: float | None


Qkv = LinearLike | Sequence[LinearLike | None]


@overload
def attention_block(
    x: Tensor,
    qkv: Qkv,
    out: LinearLike,
    *,
    num_heads: int,
    return_sum: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Tensor: ...
@overload
def attention_block(
    x: Tensor, qkv: Qkv, out: LinearLike, *, num_heads: int, return_sum: Literal[True], **options: Unpack[_Keywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention_block(
    x: Tensor, qkv: Qkv, out: LinearLike, *, num_heads: int, return_sum: bool, **options: Unpack[_Keywords]
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention_block(
    x: Tensor,
    qkv: Qkv,
    out: LinearLike,
    *,
    num_heads: int,
    num_kv_heads: int | None = None,
    memory: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | Tensor | None = None,
    memory_cu_seqlens: Tensor | None = None,
    memory_max_seqlen: int | Tensor | None = None,
    rope: tuple[Tensor, Tensor] | None = None,
    rope_interleaved: bool = False,
    q_norm: NormLike | None = None,
    k_norm: NormLike | None = None,
    attend: Callable[..., Tensor] | None = None,
    attention_dropout_p: float = 0.0,
    pre_norm: NormLike | None = None,
    post_norm: NormLike | None = None,
    residual: Tensor | None = None,
    dropout_p: float = 0.0,
    return_sum: bool = False,
    seed: Tensor | None = None,
    **attention_options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """`post_norm(dropout(out(attention(qkv(pre_norm(x))))) + residual)`, as one autograd Function.

    Args:
        x: padded [B, L, width], or packed [T, width].
        qkv: one projection whose outputs are Q, K and V side by side, or `(q, kv)`, or `(q, k, v)`.
        out: the output projection. Each projection is an `ff.Linear` or a module, as in `feed_forward_block`.
        num_heads, num_kv_heads: the second is by default the first, and divides it (GQA).
        memory: what the keys and values are projected from, for cross-attention; padded or packed like `x`.
        cu_seqlens, max_seqlen: the offsets and longest length of a packed `x`, as in `varlen_attention`.
        memory_cu_seqlens, memory_max_seqlen: those of a packed `memory`.
        rope, rope_interleaved, q_norm, k_norm: `(cos, sin)`, and the other arguments of `ff.rope`.
        attend: called as `attend(q, k, v)` in place of attention, for instance to use a KV cache. The heads are
            [B, H, L, D] or [T, H, D]. With `qkv=(q, None)` it gets None for `k` and `v`.
        attention_dropout_p: dropout on the attention weights.
        **attention_options: `causal`, `key_mask`, `window` and the other options of `ff.attention`.

    The remaining arguments and the result are those of `feed_forward_block`.
    """
    frame = checked_frame(_OP, x, residual, pre_norm, post_norm, dropout_p, return_sum, seed)
    if x.dim() != (2 if cu_seqlens is not None else 3) and not (attend is not None and x.dim() == 2):
        raise ValueError(f"{_OP}: x has shape {list(x.shape)}, expected [B, L, width], or [T, width] with cu_seqlens")
    if memory is not None:
        _check_memory(frame, memory)
    kv_heads = num_heads if num_kv_heads is None else num_kv_heads
    check_integer(_OP, "num_heads", num_heads, 1)
    check_integer(_OP, "num_kv_heads", kv_heads, 1)
    if num_heads % kv_heads:
        raise ValueError(f"{_OP}: num_kv_heads is {kv_heads}, which does not divide num_heads, {num_heads}")
    projections = _checked_projections(frame, qkv, memory, attend is not None)
    out = checked_linear(frame, "out", out, "heads * head size", x.shape[-1])

    if attention_dropout_p:
        attention_options["dropout_p"] = attention_dropout_p
    if cu_seqlens is not None:
        keys = (cu_seqlens, max_seqlen) if memory is None else (memory_cu_seqlens, memory_max_seqlen)
        attention_options.update(query_offsets=cu_seqlens, max_seqlen_q=max_seqlen)
        attention_options["key_offsets"], attention_options["max_seqlen_k"] = keys
    if memory_cu_seqlens is not None and (memory is None or cu_seqlens is None):
        raise ValueError(f"{_OP}: memory_cu_seqlens needs memory and cu_seqlens")
    if attend is not None and attention_options:
        raise ValueError(f"{_OP}: attend replaces attention, so {', '.join(attention_options)} would be ignored")
    q_norm = q_norm if q_norm is None else read_norm(q_norm) or q_norm
    k_norm = k_norm if k_norm is None else read_norm(k_norm) or k_norm
    call = _Call(projections, num_heads, kv_heads, memory, rope, rope_interleaved, q_norm, k_norm, attention_options)

    if use_kernels(_OP, x):
        seed = seed_for(dropout_p or attention_dropout_p, x, seed)
        is_plain = isinstance(out, Linear) and not any(map(callable, projections.values()))
        if attend is None and is_plain and frame.can_fuse():
            result = _fused(frame, call, out, seed)  # type: ignore[arg-type]
            if result is not None:
                return result
    attended = _compose(frame, call, attend, seed)
    if isinstance(out, Linear) and out.weight.shape[1] != attended.shape[-1]:
        check_tensor(_OP, "out.weight", out.weight, shape=(x.shape[-1], attended.shape[-1]))
    return frame.result(project(out, attended), seed)
