"""A whole small GPT from the fused ops: pre-norm, RoPE, GQA and SwiGLU. It trains, then generates with a KV cache."""

import torch
from torch import Tensor, nn

import fusedformer as ff

TEXT = b"The quick brown fox jumps over the lazy dog. Pack my box with five dozen liquor jugs. "
WIDTH = 64
HEADS = 4
KV_HEADS = 2
HEAD_SIZE = WIDTH // HEADS
CONTEXT = 48
STEPS = 120


class KVCache:
    """One layer's keys and values. The block hands them over already rotated, so they are stored as they come."""

    def __init__(self, batch_size: int, like: Tensor) -> None:
        self.k = like.new_empty(batch_size, KV_HEADS, CONTEXT, HEAD_SIZE)
        self.v = torch.empty_like(self.k)
        self.length = 0

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Takes and returns [batch, heads, new tokens, head size]."""
        is_prefill = self.length == 0
        self.length += q.shape[2]
        if is_prefill:  # the whole prompt at once, as in training
            self.k[:, :, : self.length] = k
            self.v[:, :, : self.length] = v
            return ff.attention(q, k, v, causal=True)
        lengths = torch.full((len(q),), self.length, device=q.device)
        return ff.decode_attention(q, self.k, self.v, lengths, new_k=k, new_v=v)  # it also writes the cache


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_SIZE, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp_norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.gate = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, rope: tuple[Tensor, Tensor], cache: KVCache | None) -> Tensor:
        x = ff.attention_block(
            x,
            self.qkv,
            self.out,
            num_heads=HEADS,
            num_kv_heads=KV_HEADS,
            pre_norm=self.attention_norm,
            rope=rope,
            causal=cache is None,  # `attend` does its own masking
            attend=cache.attend if cache else None,
        )
        return ff.feed_forward_block(x, self.up, self.down, gate=self.gate, activation="silu", pre_norm=self.mlp_norm)


class GPT(nn.Module):
    def __init__(self, vocab_size: int = 128, num_layers: int = 2) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.02 * torch.randn(vocab_size, WIDTH))  # the output layer's weight too
        self.layers = nn.ModuleList(Layer() for _ in range(num_layers))
        self.norm = nn.RMSNorm(WIDTH, eps=1e-6)
        angles = torch.outer(torch.arange(CONTEXT), 10_000 ** -torch.arange(0, 1, 2 / HEAD_SIZE))
        self.cos = nn.Buffer(angles.cos(), persistent=False)
        self.sin = nn.Buffer(angles.sin(), persistent=False)

    def forward(self, ids: Tensor, caches: list[KVCache] | None = None) -> Tensor:
        """Returns the last hidden states. With caches, `ids` follow the tokens that those hold."""
        start = caches[0].length if caches else 0
        positions = slice(start, start + ids.shape[1])
        rope = self.cos[positions], self.sin[positions]
        x = ff.embed(ids, self.embedding)
        for index, layer in enumerate(self.layers):
            x = layer(x, rope, caches[index] if caches else None)
        return self.norm(x)

    def loss(self, ids: Tensor) -> Tensor:
        return ff.linear_cross_entropy(self(ids[:, :-1]), self.embedding, ids[:, 1:])

    @torch.no_grad()
    def generate(self, prompt: Tensor, new_tokens: int) -> Tensor:
        """Returns the greedy continuation. The first call is the prefill, and each later one decodes a token."""
        caches = [KVCache(len(prompt), self.embedding) for _ in self.layers]
        inputs = [prompt]
        for _ in range(new_tokens):
            logits = self(inputs[-1], caches)[:, -1:] @ self.embedding.T
            inputs.append(logits.argmax(-1))
        return torch.cat(inputs[1:], 1)


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = GPT().to(device)
optimizer = ff.optim.AdamW(model.parameters(), lr=3e-3, max_grad_norm=1.0)
windows = torch.tensor(list(2 * TEXT), device=device).unfold(0, CONTEXT + 1, 1)

for _ in range(STEPS):
    model.loss(windows[torch.randint(len(windows), (8,))]).backward()
    optimizer.step()
    optimizer.zero_grad()

prompt = torch.tensor([list(TEXT[:9])], device=device)
continuation = model.generate(prompt, 35)
written = torch.cat([prompt, continuation], 1)
without_cache = (model(written)[:, 8:-1] @ model.embedding.T).argmax(-1)
text = bytes(written[0].tolist())
print(text.decode())
print(
    "It has learnt the text, and the cache changes nothing:",
    TEXT.startswith(text) and without_cache.equal(continuation),
)
