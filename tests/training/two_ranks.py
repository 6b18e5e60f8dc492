"""Run by torchrun: two ranks must make the updates of one process, under DDP and under FSDP2."""

import copy
import sys
from pathlib import Path

import numpy as np
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import fusedformer as ff
from fusedformer.training.devices import Ranks, joined_ranks
from fusedformer.training.text.parallel import ParallelText
from fusedformer.training.text.vocabulary import Vocabulary
from fusedformer.training.trainer.data import Batches, Corpus
from fusedformer.training.trainer.update import Update

# The last leaves rank 1 with no sentence at all.
BATCHES = [np.arange(9), np.arange(9, 21), np.array([30])]


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for layer in [*model.encoder.layers, *model.decoder.layers]:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    assert all(isinstance(weight, DTensor) for weight in model.parameters())
    return model


def follow(model, corpus, ranks, passes):
    """Each step's loss, gradient norm and weights. A large eps keeps Adam from magnifying rounding errors."""
    optimizer = ff.optim.AdamW(model.parameters(), lr=0.01, eps=1e-2, max_grad_norm=1.0)
    capacities = Batches(corpus, 1000, 0, False).capacities()
    update = Update(model, optimizer, corpus, capacities, ranks, passes=passes, bf16=False, label_smoothing=0.1)
    steps = []
    for pairs in BATCHES:
        loss = ranks.sum(update(pairs))
        weights = [weight.detach() for weight in model.parameters()]
        weights = [weight.full_tensor() if isinstance(weight, DTensor) else weight.clone() for weight in weights]
        steps.append((loss, optimizer.grad_norm, weights))
    return steps


def main():
    text = ParallelText.checked(*map(Path, sys.argv[1:]))
    vocabulary = Vocabulary.learn(text, 40)
    corpus = Corpus(text, vocabulary, 256)
    assert all(len({corpus.target.lengths[pairs[rank::2]].sum() for rank in (0, 1)}) == 2 for pairs in BATCHES)
    torch.manual_seed(0)
    model = ff.Transformer(ff.TransformerConfig(len(vocabulary), 32, 2, 2, 2, 64, dropout=0.0, norm_first=True))
    cpu = torch.device("cpu")
    expected = follow(copy.deepcopy(model), corpus, Ranks(cpu), passes=1)
    with joined_ranks(cpu) as ranks:
        for wrap in (DistributedDataParallel, sharded):
            for passes in (1, 2):
                torch.testing.assert_close(follow(wrap(copy.deepcopy(model)), corpus, ranks, passes), expected)
                print(f"rank {ranks.rank} agrees under {wrap.__name__} in {passes} passes", flush=True)


if __name__ == "__main__":
    main()
