"""Plain long attention by torch's cuDNN kernel, where `fusedformer tune --allow-cudnn` found that faster."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusedformer.kernels import runtime, tuned
from fusedformer.kernels.attn.call import Inputs, Options, unstack
from fusedformer.ops.backends import forced_backend, log_step_down

SHORTEST = 1024


def shape_class(head_size: int, causal: bool) -> str:
    return f"head {head_size}, {'causal' if causal else 'dense'}"


def can_run(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> bool:
    return torch.backends.cuda.can_use_cudnn_attention(
        torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, causal, False)
    )


def run(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None = None) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)


def routed_attention(op: str, inputs: Inputs, options: Options) -> Tensor | None:
    """The result for a padded batch, or None if this call stays with our kernels."""
    if torch.compiler.is_compiling() or inputs.q.shape[2] < SHORTEST or forced_backend():
        return None
    causal = options.right == 0
    if shape_class(inputs.q.shape[3], causal) not in tuned.load(runtime.gpu_of(inputs.q)).cudnn:
        return None
    q, k, v = unstack(inputs.q, inputs.k, inputs.v, options.kv_heads)
    features = inputs.bias, inputs.key_mask, inputs.mask, options.left, options.softcap, options.right or None
    plain = all(feature is None for feature in features) and not options.dropout_p and q.shape == k.shape == v.shape
    if not plain or torch.are_deterministic_algorithms_enabled() or not can_run(q, k, v, causal):
        return None
    log_step_down(op, "`fusedformer tune --allow-cudnn` chose cuDNN for plain long attention; results may not repeat")
    return run(q, k, v, causal, options.scale)
