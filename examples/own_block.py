"""A pre-norm decoder block of your own, from the fused ops, on sequences packed without padding."""

import torch
from torch import Tensor, nn

import fusedformer as ff


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm_weights = nn.Parameter(torch.ones(2, width))
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor, residual: Tensor | None, offsets: Tensor, longest: int) -> tuple[Tensor, Tensor]:
        """Returns its last sublayer's output and the residual apart, so that the next norm can add them."""
        x, residual = ff.add_rms_norm(x, residual, self.norm_weights[0], return_sum=True)
        q, k, v = self.qkv(x).unflatten(1, (3, self.heads, -1)).unbind(1)
        x = self.out(ff.varlen_attention(q, k, v, offsets, offsets, longest, longest, causal=True).flatten(1))
        x, residual = ff.add_rms_norm(x, residual, self.norm_weights[1], return_sum=True)
        x = ff.feed_forward(x, self.up.weight, self.up.bias, self.down.weight, self.down.bias, activation="gelu")
        return x, residual


device = "cuda" if torch.cuda.is_available() else "cpu"
block = Block(width=128, heads=2).to(device)
tokens = torch.randn(5 + 30 + 12, 128, device=device)
offsets = torch.tensor([0, 5, 35, 47], dtype=torch.int32, device=device)

together, _ = block(tokens, None, offsets, 30)
alone, _ = block(tokens[:5], None, offsets[:2], 5)
print("The first sequence is the same alone:", torch.allclose(together[:5], alone, atol=1e-4))
