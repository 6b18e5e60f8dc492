"""Two ranks, each with half of a batch, must make the update that the stock model makes from all of it."""

import copy
import datetime
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import fusedformer as ff
from tests.adapters.models import VOCABULARY, batch, build, kernels_in

RANKS, STEPS = 2, 2


class TorchTagger(nn.Module):
    """A torch.nn model that is called as Hugging Face's are."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 32), nn.Linear(32, VOCABULARY)
        self.model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 48, 0.0, batch_first=True), 1)

    def forward(self, input_ids, attention_mask, labels, num_items_in_batch):
        hidden = self.model(self.embedding(input_ids), src_key_padding_mask=attention_mask == 0)
        total = nn.functional.cross_entropy(self.head(hidden).mT, labels, reduction="sum")
        return {"loss": total / num_items_in_batch}


def with_ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def with_fsdp(model):
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    return model


def train(model, inputs, label_count):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(STEPS):
        output = model(**inputs, num_items_in_batch=label_count)
        output["loss"].backward()
        optimiser.step()
        optimiser.zero_grad()
    return output


def run_rank(rank, store):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=10)
    dist.init_process_group("gloo", store=dist.FileStore(store, RANKS), rank=rank, world_size=RANKS, timeout=timeout)
    llama = build("llama", tie_word_embeddings=True).cpu().train()
    inputs = batch(llama, "right", labels=True)  # the second rank's row has fewer labels
    inputs = {name: value.cpu() for name, value in inputs.items()}
    share, label_count = {name: value[rank, None] for name, value in inputs.items()}, (inputs["labels"] != -100).sum()
    for start, distribute in itertools.product((TorchTagger(), llama), (with_ddp, with_fsdp)):
        stock, model = copy.deepcopy(start), copy.deepcopy(start)
        train(stock, inputs, label_count)
        assert all(entry.part == "loss" for entry in ff.swap(model, fuse_loss=True).left)
        with ff.backend("kernels"), ff.testing.interpret() as launches:
            output = train(distribute(model), share, label_count / RANKS)  # the ranks' gradients are averaged
        assert kernels_in(launches) == {"attention", "norm", "ffn"}
        assert "logits" not in output
        weights = {name: x.full_tensor() if distribute is with_fsdp else x for name, x in model.state_dict().items()}
        torch.testing.assert_close(weights, dict(stock.state_dict()), atol=1e-5, rtol=1e-4)
        assert not any(map(torch.equal, stock.parameters(), start.parameters()))
    dist.destroy_process_group()


@pytest.mark.slow
def test_ddp_and_fsdp_give_the_update_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (str(tmp_path / "store"),), RANKS)
