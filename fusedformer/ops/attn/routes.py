"""The calls on a GPU that torch's attention kernels do faster than ours, and how to hand them over.

The drop-in and the blocks ask here. `ff.attention` and `ff.varlen_attention` always run ours.
"""

from typing import Any

import torch
from torch import Tensor

from fusedformer import _torch_compat
from fusedformer.kernels.attn.interface import Inputs, Options, features
from fusedformer.ops.attn.arguments import Sizes, check_offset_values
from fusedformer.ops.support.backends import forced_backend
from fusedformer.ops.support.precision import without_autocast
from fusedformer.ops.torch_path.attention.direct import torch_sdpa
from fusedformer.ops.torch_path.attention.padded import without_key_mask

_LONGEST_PLAIN = 128  # beyond this, FlashAttention and cuDNN beat our kernels at plain attention
_LONGEST_PACKED = 512  # most sequences of a packed batch are far shorter than its longest, and those we do best
# Around torch's kernels a block runs as the single ops, which take more launches and copies, and twice the host time.
# These estimate what repays that. Work is queries x keys x heads x head size.
_LONGEST_IN_A_BLOCK = 512
_MOST_WORK_IN_A_BLOCK = 2**32
_MOST_FP32_WORK_IN_A_BLOCK = 2**26
_VECTOR_BYTES = 16


def torch_is_faster(q: Tensor, k: Tensor, *, masked: bool = False, dropout_p: float = 0.0) -> bool:
    """Whether to leave a [..., H, L, D] call on a GPU to torch's `scaled_dot_product_attention`.

    It is the faster at plain long attention, causal or not, and in fp32, where only it uses tensor cores. `masked`
    says that the call has a mask or a bias. Forced kernels keep every call, as do deterministic algorithms.
    """
    if not q.is_cuda:
        return False
    sizes = Sizes(0, q.shape[-3], k.shape[-3], q.shape[-2], k.shape[-2], q.shape[-1], q.dtype, q.device)
    return _torch_is_faster(sizes, masked, dropout_p, min(sizes.query_count, sizes.key_count), _LONGEST_PLAIN)


def _torch_is_faster(sizes: Sizes, masked: bool, dropout_p: float, length: int, longest_of_ours: int) -> bool:
    if forced_backend() == "kernels" or torch.are_deterministic_algorithms_enabled():
        return False
    if sizes.dtype == torch.float32:  # its fused fp32 kernel has no GQA, and reads 16 bytes at a time
        return sizes.heads == sizes.kv_heads and sizes.head_size % 4 == 0
    return not masked and not dropout_p and length > longest_of_ours


def should_use_torch(sizes: Sizes, inputs: Inputs, options: Options) -> bool:
    """Whether `attend_with_torch` computes this checked call, and is the faster. Values are as wide as keys."""
    if sizes.device.type != "cuda" or forced_backend() is not None or sizes.dtype == torch.float64:
        return False
    in_use = features(inputs, options) - {"dropout_p"}
    if options.dropout_p == 1 or options.bottom_right:  # torch's fused kernels give NaN, and have no such flag
        return False
    is_plain = not in_use or (in_use == {"right"} and options.is_causal)
    if sizes.batch_size is not None:
        length = min(sizes.query_count, sizes.key_count)
        is_faster = _torch_is_faster(sizes, not is_plain, options.dropout_p, length, _LONGEST_PLAIN)
        return (is_plain or in_use == {"key_mask"}) and is_faster and length > 0 and sizes.batch_size > 0
    return is_plain and _suits_varlen_kernels(sizes, inputs, options)


def repays_unfusing(sizes: Sizes, options: Options) -> bool:
    """Whether a call that `should_use_torch` gains more there than a block loses by running as the single ops."""
    length = sizes.key_count if sizes.batch_size is not None else min(options.max_seqlen_k, sizes.key_count)
    work = (sizes.batch_size or 1) * sizes.query_count * length * sizes.heads * sizes.head_size
    if sizes.dtype == torch.float32:
        return work > _MOST_FP32_WORK_IN_A_BLOCK
    return length > _LONGEST_IN_A_BLOCK and work > _MOST_WORK_IN_A_BLOCK


def _suits_varlen_kernels(sizes: Sizes, inputs: Inputs, options: Options) -> bool:
    if torch.compiler.is_compiling() or torch.version.hip or not _torch_compat.has_varlen_attention():
        return False  # one compiled graph is to serve every length
    # Torch leaves a query with no keys unwritten, and we cannot vouch for the dropout masks of its fp32 kernel.
    if inputs.query_offsets is None or inputs.query_offsets is not inputs.key_offsets or options.dropout_p:
        return False
    if not 0 < inputs.query_offsets.shape[0] - 1 < 2**16 or not 0 < options.max_seqlen_q == options.max_seqlen_k:
        return False
    backends = torch.backends.cuda
    if sizes.dtype == torch.float32:
        is_available = backends.mem_efficient_sdp_enabled()
    else:  # on consumer cards, FlashAttention has no backward pass for the sizes between
        fits = sizes.head_size % 8 == 0 and (sizes.head_size <= 192 or sizes.head_size == 256)
        is_available = fits and backends.flash_sdp_enabled() and backends.is_flash_attention_available()
    longest = min(options.max_seqlen_q, sizes.query_count)
    return is_available and longest > 0 and _torch_is_faster(sizes, False, 0.0, longest, _LONGEST_PACKED)


def unused_rows(op: str, sizes: Sizes, inputs: Inputs, options: Options) -> Tensor | None:
    """Return a [T, 1, 1] mask of a packed call's rows past the last offset. It checks the offsets, as ours would."""
    offsets = inputs.query_offsets
    if offsets is None:
        return None
    longest = options.max_seqlen_q, options.max_seqlen_k
    check_offset_values(op, offsets, offsets, (sizes.query_count, sizes.key_count), longest)
    return (torch.arange(sizes.query_count, device=sizes.device) >= offsets[-1]).view(-1, 1, 1)


def attend_with_torch(inputs: Inputs, options: Options, unused: Tensor | None) -> Tensor:
    """Return the result of a call that `should_use_torch`. `unused` is from `unused_rows`."""
    inputs = without_key_mask(inputs, options)
    q, k, v = inputs.qkv
    if inputs.query_offsets is None or unused is None:
        has_groups = q.shape[1] != k.shape[1]
        with without_autocast(q):
            return torch_sdpa(
                q, k, v, inputs.mask, options.dropout_p, options.is_causal, scale=options.scale, enable_gqa=has_groups
            )

    # Torch's kernels write neither the result nor the gradients of unused rows.
    q, k, v = (_ZeroUnusedGradient.apply(_aligned(heads), unused) for heads in (q, k, v))
    offsets = inputs.query_offsets.contiguous()
    longest = min(options.max_seqlen_q, q.shape[0])
    out = _torch_compat.varlen_attention(q, k, v, offsets, longest, options.is_causal, options.scale)
    out.data.masked_fill_(unused, 0)  # behind autograd's back, which spares a copy: backward reads none of these rows
    return out


def _aligned(heads: Tensor) -> Tensor:
    vector = _VECTOR_BYTES // heads.element_size()
    row_stride, head_stride, feature_stride = heads.stride()
    if (
        head_stride
        and feature_stride == 1
        and row_stride % vector == head_stride % vector == heads.storage_offset() % vector == 0
    ):
        return heads
    return heads.clone(memory_format=torch.contiguous_format)


class _ZeroUnusedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, unused: Tensor) -> Tensor:
        ctx.unused = unused
        return heads.view_as(heads)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.where(ctx.unused, 0, grad), None
