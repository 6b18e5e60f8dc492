"""Random arguments for each op, by name."""

import itertools

import torch

import fusedformer as ff
from tests.helpers import DEVICE, randn


def norm_inputs(rows=5, width=48, dtype=torch.float32, centred=True, device=DEVICE):
    shapes = {"x": (rows, width), "residual": (rows, width), "weight": (width,), "bias": (width,)}
    return {
        name: randn(*shape, dtype=dtype, device=device) for name, shape in shapes.items() if centred or name != "bias"
    }


def ffn_inputs(rows=9, width=32, hidden=48, dtype=torch.float32, gated=False, device=DEVICE):
    def layer(name, out, into):
        weight = randn(out, into, dtype=dtype, scale=into**-0.5, device=device)
        return {f"w_{name}": weight, f"b_{name}": randn(out, dtype=dtype, device=device)}

    inputs = {"x": randn(rows, width, dtype=dtype, device=device)} | layer("in", hidden, width)
    return inputs | layer("out", width, hidden) | (layer("gate", hidden, width) if gated else {})


def attention_inputs(queries, keys, dtype=torch.float32, batch=1, heads=(1, 1), sizes=(16, 16), device=DEVICE):
    """`heads` is (H, Hkv), and `sizes` is (D, Dv)."""
    return {
        "q": randn(batch, heads[0], queries, sizes[0], dtype=dtype, device=device),
        "k": randn(batch, heads[1], keys, sizes[0], dtype=dtype, device=device),
        "v": randn(batch, heads[1], keys, sizes[1], dtype=dtype, device=device),
    }


def per_head_inputs(q, radius, sinks):
    """A position bias of this radius, unless it is None, and sinks if asked for."""
    inputs = {"sinks": randn(q.shape[1], dtype=q.dtype)} if sinks else {}
    return inputs if radius is None else inputs | {"position_bias": randn(q.shape[1], 2 * radius + 1, dtype=q.dtype)}


def offsets_of(lengths, device=DEVICE):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def varlen_inputs(queries, keys=None, dtype=torch.float32, heads=(1, 1), sizes=(16, 16), unused=0, device=DEVICE):
    """Sequences of these lengths, followed by `unused` rows. With no `keys`, self-attention."""
    cu_seqlens_q = offsets_of(queries, device)
    cu_seqlens_k, keys = (cu_seqlens_q, queries) if keys is None else (offsets_of(keys, device), keys)
    return {
        "q": randn(sum(queries) + unused, heads[0], sizes[0], dtype=dtype, device=device),
        "k": randn(sum(keys) + unused, heads[1], sizes[0], dtype=dtype, device=device),
        "v": randn(sum(keys) + unused, heads[1], sizes[1], dtype=dtype, device=device),
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "max_seqlen_q": max(queries, default=0),
        "max_seqlen_k": max(keys, default=0),
    }


def decode_inputs(
    lengths, capacity, queries=1, dtype=torch.float32, heads=(2, 1), sizes=(16, 16), beams=False, device=DEVICE
):
    tensors = attention_inputs(queries, capacity, dtype, len(lengths), heads, sizes, device)
    inputs = {name: tensor.detach() for name, tensor in tensors.items()}
    inputs["lengths"] = torch.tensor(lengths, dtype=torch.int32, device=device)
    if beams:
        inputs["ancestors"] = torch.randint(len(lengths), (len(lengths), capacity)).to(device)
    return inputs


def rope_inputs(
    length=5, dtype=torch.float32, size=16, pairs=8, tables="shared", norms="", heads=(3, 1), device=DEVICE
):
    """`tables` serve the whole batch ("shared", or with an axis of "one"), "each" sequence, or "packed" tokens."""
    q, k = (randn(2, length, count, size, dtype=dtype, device=device).transpose(1, 2) for count in heads)
    if tables == "packed":
        q, k = q[0].transpose(0, 1), k[0].transpose(0, 1)
    angles = randn(*{"one": (1,), "each": (2,)}.get(tables, ()), length, pairs, scale=3, trainable=False, device=device)
    inputs = {"q": q.detach().requires_grad_(), "k": k.detach().requires_grad_()}
    inputs |= {"cos": angles.cos(), "sin": angles.sin()}
    return inputs | {f"{name}_weight": randn(size, dtype=dtype, device=device) for name in norms}


def with_rms_norms(rope, weight_offset=0.0, **options):
    """`rope` as a function of `rope_inputs`, whose norms are given by their weights."""

    def norm(weight):
        return None if weight is None else ff.Norm(weight, rms=True, weight_offset=weight_offset)

    def call(q, k, cos, sin, q_weight=None, k_weight=None):
        return rope(q, k, cos, sin, q_norm=norm(q_weight), k_norm=norm(k_weight), **options)

    return call


def embed_inputs(shape=(2, 9), dtype=torch.float32, width=48, device=DEVICE):
    weight, position_table = (randn(rows, width, dtype=dtype, device=device) for rows in (13, 40))
    return {"weight": weight, "ids": torch.randint(13, shape).to(device), "position_table": position_table}


def random_mask(*shape, shown=0.7, device=DEVICE):
    return (torch.rand(shape) < shown).to(device)


def filled(tensor, index, value):
    """A copy of a leaf with `tensor[index] = value`."""
    copy = tensor.detach().clone()
    copy[index] = value
    return copy.requires_grad_(tensor.requires_grad)
