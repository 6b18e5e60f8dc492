import pytest
import torch

from fusedformer.ops.packing import HostTokens, Tokens


@pytest.mark.parametrize("seed", range(20))
def test_packing_keeps_the_real_tokens_in_order_and_unpacking_gives_zeros_elsewhere(seed):
    generator = torch.Generator().manual_seed(seed)
    mask = torch.rand(2 + seed % 4, 37, generator=generator) < seed / 19
    x = torch.randn(*mask.shape, 3, generator=generator).masked_fill(~mask[..., None], torch.nan).requires_grad_()
    tokens = HostTokens(mask.cpu().numpy(), mask.device, significant_bits=3)
    rows = tokens.pack(x)

    assert tokens.count == mask.sum() <= len(rows) <= 1.25 * tokens.count
    assert len(bin(len(rows))[2:].rstrip("0")) <= 3
    assert tokens.cu_seqlens.tolist() == [0, *mask.sum(1).cumsum(0).tolist()]
    assert tokens.max_seqlen == mask.sum(1).max()
    assert torch.equal(rows[: tokens.count], x[mask])
    assert rows.isfinite().all(), "a filler row holds padding"
    unpacked = tokens.unpack(rows)
    assert torch.equal(unpacked, x.nan_to_num(0))
    assert torch.equal(torch.autograd.grad(unpacked.sum(), x)[0], mask[..., None].expand_as(x).float())


def test_a_batch_of_one_stands_for_every_sequence():
    mask = torch.tensor([[0, 1, 1], [1, 0, 1]]).bool()
    assert Tokens(mask).pack(torch.arange(3)[None]).tolist() == [1, 2, 0, 2]
