"""An attention function with the arguments of transformers' interface, on the kernels."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.adapters.gating import is_dense, is_ordinary, should_fuse
from fusedformer.adapters.matching.attention import AttentionPlan
from fusedformer.adapters.matching.attention_core import SDPA, WRITTEN_OUT
from fusedformer.adapters.matching.attention_functions import Semantics
from fusedformer.adapters.observing.twins import follow
from fusedformer.adapters.parts.masks import Documents, documents_in, structure_of, within_documents
from fusedformer.adapters.refusal import log_refusal
from fusedformer.ops.attn import runs_kernels, torch_is_faster
from fusedformer.ops.attn.packed import varlen_attention
from fusedformer.ops.attn.padded import attention
from fusedformer.ops.support.precision import matmul_dtype

_UNDERSTOOD = {
    *("dropout", "scaling", "is_causal", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    # Bookkeeping, and what only flash attention reads because the mask says it too.
    *("use_cache", "return_dict", "num_items_in_batch", "shift_labels", "ignore_index", "labels", "logits_to_keep"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "encoder_hidden_states"),
    *("position_ids", "cache_position", "sliding_window", "deterministic", "seq_idx", "token_type_ids"),
    "tie_last_hidden_states",
}


def unknown_keyword(keywords: dict[str, Any], extras: tuple[str, ...]) -> str | None:
    for name, value in keywords.items():
        if value is not None and name not in _UNDERSTOOD and name not in extras:
            return name
    return None


class AttentionFunction(NamedTuple):
    """A model's attention function, with the module that calls it."""

    stock: Any
    module: nn.Module
    semantics: Semantics
    needs_weights: bool = False  # so only the stock function will do

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, **keywords: Any) -> Any:
        """The stock result, from the kernels where they are the faster. Packed documents stay apart either way."""
        shape = q.shape[0], q.shape[-2], k.shape[-2]
        documents = documents_in(keywords, shape[0] * shape[1], shape[0] * shape[2])
        reason = self.why_unsupported(mask, keywords)
        if reason is not None:
            log_refusal(self.module, reason)
        elif _fits(q, k, v) and (documents is not None or (is_worth_fusing(q) and runs_kernels("attention", q, v))):
            options = self._options(mask, documents, shape, k.dtype, keywords)
            if not self._stock_is_faster(q, k, options, keywords):
                return _run(q, k, v, scale=keywords.get("scaling"), dropout_p=self.rate(keywords), **options), None
        if documents is not None:
            mask = self._dense(mask, documents, shape, q.dtype, keywords)
        return self.stock(self.module, q, k, v, mask, **keywords)

    def block_options(self, x: Tensor, key_count: int, mask: Any, keywords: dict[str, Any]) -> dict[str, Any] | None:
        """The options of a block that is yet to project `x`, but for scale and dropout. None if it must call this."""
        if self.why_unsupported(mask, keywords) is not None or self.rate(keywords) != keywords["dropout"]:
            return None
        shape = x.shape[0], x.shape[1], key_count
        documents = documents_in(keywords, shape[0] * shape[1], shape[0] * shape[2])
        options = self._options(mask, documents, shape, matmul_dtype(x), keywords)
        return None if "cu_seqlens" in options else options

    def why_unsupported(self, mask: Any, keywords: dict[str, Any]) -> str | None:
        unknown = unknown_keyword(keywords, self.semantics.extras)
        if unknown is not None:
            return f"its attention was given {unknown}, which we do not know"
        if not is_dense(mask):
            return f"its mask is a {type(mask).__name__}"
        if keywords.get("output_attentions") or self.needs_weights:
            return "the attention weights may be wanted"
        return None

    def rate(self, keywords: dict[str, Any]) -> float:
        drops = self.module.training or not self.semantics.eager or self.stock is _written_out
        return keywords.get("dropout", 0.0) if drops else 0.0

    def is_causal(self, query_count: int, keywords: dict[str, Any]) -> bool:
        """Where there is no mask."""
        if self.stock is _sdpa:
            return keywords["is_causal"]
        return not self.semantics.eager and is_causal_in_sdpa(self.module, query_count, keywords)

    def extras(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """The soft cap and the sinks, as options of our attention."""
        sinks = None if self.semantics.sinks is None else follow(self.module, self.semantics.sinks)
        extras = {"softcap": keywords.get("softcap"), "sinks": sinks}
        return {name: value for name, value in extras.items() if value is not None}

    def _dense(
        self,
        mask: Tensor | None,
        documents: Documents,
        shape: tuple[int, int, int],
        dtype: torch.dtype,
        keywords: dict[str, Any],
    ) -> Tensor:
        """The mask that keeps packed documents apart, in the form that the stock function takes."""
        whole = within_documents(mask, documents, shape)
        if mask is None and self.is_causal(shape[1], keywords):
            return whole.tril()
        return as_additive(whole, dtype) if mask is None and self.semantics.eager else whole

    def _options(
        self,
        mask: Tensor | None,
        documents: Documents | None,
        shape: tuple[int, int, int],
        dtype: torch.dtype,
        keywords: dict[str, Any],
    ) -> dict[str, Any]:
        """Their mask and keywords, as options of `attention`, or with `cu_seqlens` of `varlen_attention`."""
        bias = keywords.get("position_bias")
        extras = self.extras(keywords)
        with_bias = extras if bias is None else extras | {"bias": bias}
        if mask is None:
            causal = self.is_causal(shape[1], keywords)
            if documents is None:
                return with_bias | {"causal": "top_left" if causal else False}
            if bias is None and documents.query_offsets is documents.key_offsets and shape[1] == shape[2]:
                offsets = {"cu_seqlens": documents.query_offsets, "max_seqlen": documents.longest}
                return extras | offsets | {"causal": causal}
        else:
            found = structure_of(mask, documents, shape, finite=mask.dtype != torch.bool or bias is not None)
            if found is not None and (bias is None or "cu_seqlens" not in found):
                return with_bias | found
        if documents is not None:
            mask = self._dense(mask, documents, shape, dtype, keywords)
        assert mask is not None
        if mask.dtype != torch.bool:
            return extras | {"bias": mask if bias is None else bias + mask}
        if bias is None:
            return extras | {"mask": mask}
        return extras | {"bias": torch.where(mask, bias, max(torch.finfo(dtype).min, torch.finfo(bias.dtype).min))}

    def _stock_is_faster(self, q: Tensor, k: Tensor, options: dict[str, Any], keywords: dict[str, Any]) -> bool:
        """Packed and windowed calls do less work in the kernels, and eager attention stores its scores."""
        if self.semantics.eager or "cu_seqlens" in options or "window" in options:
            return False
        masked = not options.keys() <= {"causal"} or options.get("causal") == "bottom_right"
        return torch_is_faster(q, k, masked=masked, dropout_p=keywords.get("dropout", 0.0))


def function_of(module: nn.Module, plan: AttentionPlan) -> AttentionFunction:
    stock = plan.function
    if isinstance(stock, str):
        stock = {SDPA: _sdpa, WRITTEN_OUT: _written_out}[stock]
    return AttentionFunction(stock, module, plan.semantics)


def _sdpa(
    _module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, scaling: float, dropout: float, is_causal: bool
) -> tuple[Tensor, None]:
    """What a layer does that calls torch's SDPA by itself."""
    is_grouped = q.shape[1] != k.shape[1]
    out = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal, scale=scaling, enable_gqa=is_grouped)
    return out.transpose(1, 2), None


def _written_out(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, position_bias: Any = None, **keywords: Any
) -> tuple[Tensor, None]:
    """What a layer does that writes attention out."""
    added = [each.to(q.dtype) for each in (mask, position_bias) if each is not None]
    return _sdpa(module, q, k, v, sum(added[1:], added[0]) if added else None, is_causal=False, **keywords)


def is_worth_fusing(q: Tensor) -> bool:
    return q.dim() == 4 and should_fuse("attention", q, q.shape[1] * q.shape[3])


def is_causal_in_sdpa(module: nn.Module, query_count: int, keywords: dict[str, Any]) -> bool:
    """As transformers' "sdpa" decides it, where there is no mask."""
    causal = keywords.get("is_causal")
    return query_count > 1 and (getattr(module, "is_causal", True) if causal is None else causal)


def as_additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask, as "eager" takes it."""
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def _run(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None = None, max_seqlen: int = 0, **options: Any
) -> Tensor:
    """[B, H, L, D] in, and [B, L, H, D] out."""
    if cu_seqlens is None:
        return attention(q, k, v, **options).transpose(1, 2).contiguous()
    batch, _, length, _ = q.shape
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    out = varlen_attention(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, **options)
    return out.unflatten(0, (batch, length))


def _fits(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Their functions also broadcast, as for learned queries that serve a whole batch."""
    return (
        q.dim() == k.dim() == 4
        and is_ordinary(q)
        and k.shape[:-1] == v.shape[:-1]
        and q.shape[0] == k.shape[0]
        and q.shape[1] % k.shape[1] == 0
    )
