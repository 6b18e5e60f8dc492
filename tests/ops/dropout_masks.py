"""The masks that the ops draw under one seed, read back through inputs chosen to show them."""

import torch
import torch.nn.functional as F

import fusedformer as ff


def seeded(function):
    def call(*args, **kwargs):
        torch.manual_seed(1)
        return function(*args, **kwargs)

    return call


def norm_mask(x, rate):
    return seeded(ff.add_rms_norm)(torch.ones_like(x), None, None, dropout_p=rate, return_sum=True)[1] != 0


def ffn_mask(x, width, rate):
    w_in, b_in, w_out = x.new_zeros(width, x.shape[-1]), x.new_ones(width), torch.eye(width).to(x)
    return seeded(ff.feed_forward)(x.detach(), w_in, b_in, w_out, None, dropout_p=rate) != 0


def attention_mask(q, k, rate):
    identity = torch.eye(k.shape[2]).to(k).expand(*k.shape[:2], -1, -1)
    return seeded(ff.attention)(torch.zeros_like(q), k.detach(), identity, dropout_p=rate) != 0


def varlen_mask(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, rate):
    """[B, H, max_seqlen_q, max_seqlen_k]"""
    positions = torch.cat([torch.arange(length) for length in cu_seqlens_k.diff().tolist()])
    identity = F.one_hot(F.pad(positions, (0, len(k) - len(positions))), max_seqlen_k).to(k)
    v = identity[:, None].expand(-1, k.shape[1], -1)
    offsets = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    out = seeded(ff.varlen_attention)(torch.zeros_like(q), torch.zeros_like(k), v, *offsets, dropout_p=rate)
    sequences = out[: cu_seqlens_q[-1]].split(cu_seqlens_q.diff().tolist())
    return torch.nn.utils.rnn.pad_sequence(list(sequences), batch_first=True).transpose(1, 2) != 0


def assert_matches_with_mask(op, inputs, keep, **options):
    """The accuracy rule, against a reference that is given the mask which `op` draws."""
    ff.testing.assert_accurate(
        lambda **tensors: seeded(getattr(ff, op))(**tensors, **options),
        lambda **tensors: getattr(ff.reference, op)(**tensors, **options, keep=keep),
        inputs,
    )
