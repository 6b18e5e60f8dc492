"""`swap(unpad=True, cuda_graph=True)` gives what `unpad=True` alone does, dropout included."""

import copy
import gc
import pickle

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard

import fusedformer as ff
from fusedformer.adapters.cuda_graphs import stack
from fusedformer.adapters.cuda_graphs.capture import Capture
from fusedformer.adapters.unpadding.packing import tokens_for_graphs
from fusedformer.log import log_once
from tests.adapters.models import VOCABULARY, build, swapped_copy
from tests.adapters.padded import two_layers

slow = pytest.mark.slow
gpu = pytest.mark.gpu
CALLS_TO_RECORD = 4  # at the most


@pytest.fixture
def replays(monkeypatch):
    """A list that gains the capture of each forward pass that is replayed."""
    log_once.cache_clear()
    found = []
    forward = Capture.forward
    monkeypatch.setattr(Capture, "forward", lambda self, inputs: found.append(self) or forward(self, inputs))
    return found


def batch(lengths=(7, 4), width=7, device="cuda"):
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    ids = torch.randint(3, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(sum(lengths))) * mask
    inputs = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    return {name: value.to(device) for name, value in inputs.items()}


def step(model, inputs, **options):
    loss = model(**inputs, **options).loss
    if loss.requires_grad:
        loss.backward()
    return loss.detach()


def record(model):
    for _ in range(CALLS_TO_RECORD):
        step(model, batch())


def pair(model):
    """(graphed, eager). The first has recorded its graphs."""
    model = model.cuda().train()
    graphed = swapped_copy(model, unpad=True, cuda_graph=True)
    record(graphed)
    return graphed, swapped_copy(model, unpad=True)


def compare(models, program, replays):
    """Return the captures that were replayed."""
    replays.clear()
    results = []
    for model in models:
        model.zero_grad()
        torch.manual_seed(1)
        results.append((program(model), [x.grad for x in model.parameters()]))
    torch.testing.assert_close(*results)
    return list(replays)


def test_it_needs_unpad():
    with pytest.raises(ValueError, match="cuda_graph=True needs unpad=True"):
        ff.swap(build("bert"), cuda_graph=True)


def test_on_a_cpu_it_does_nothing(replays, caplog):
    model = build("bert").cpu().train()
    models = [swapped_copy(model, unpad=True, cuda_graph=cuda_graph) for cuda_graph in (True, False)]
    assert not compare(models, lambda model: [step(model, batch(device="cpu")) for _ in range(5)], replays)
    assert not caplog.messages


def test_random_batches_come_in_few_sizes():
    sizes = set()
    for _ in range(200):
        mask = torch.arange(128, device="cpu") < torch.randint(1, 129, (32, 1), device="cpu")
        tokens = tokens_for_graphs(mask.numpy(), mask.device, has_memory=False)
        assert 0 <= len(tokens.places) - tokens.count < 128
        sizes.add((len(tokens.places), tokens.max_seqlen))
    assert len(sizes) <= 12


@gpu
@slow
@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3", "bart", "t5"])
def test_one_graph_serves_other_lengths_and_paddings(family, replays, caplog):
    stock = two_layers(family) if family in ("modernbert", "t5") else build(family)
    models = pair(stock)
    recorded = set(replays)
    assert len(recorded) == 1 + stock.config.is_encoder_decoder
    assert set(compare(models, lambda model: step(model, batch((5, 7), width=9)), replays)) == recorded
    assert not caplog.messages


@gpu
@slow
@pytest.mark.parametrize(("family", "options"), [("gemma2", {}), ("bloom", {}), ("opt", {"dropout": 0.0})])
def test_a_layers_own_code_is_replayed_too(family, options, replays, caplog):
    models = pair(two_layers(family, **options))
    assert len(compare(models, lambda model: step(model, batch((6, 7))), replays)) == 1
    assert not caplog.messages


@gpu
@slow
def test_own_codes_dropout_is_the_same_in_a_replay_and_in_an_eager_call(replays):
    model = swapped_copy(
        build("bloom", hidden_dropout=0.3, attention_dropout=0.3).cuda().train(), unpad=True, cuda_graph=True
    )
    losses = []
    for seed in 1, 2, 1, 2:
        torch.manual_seed(seed)
        losses.append(step(model, batch()))
    assert len(replays) == 2
    torch.testing.assert_close(losses[2:], losses[:2])
    assert losses[0] != losses[1]


@gpu
@slow
def test_forwards_that_wait_or_are_dropped_and_a_second_backward(replays):
    def program(model):
        model(**batch())
        loss = model(**batch((7, 6))).loss * model(**batch((3, 7))).loss
        loss.backward(retain_graph=True)
        loss.backward()

    assert len(set(compare(pair(build("bert")), program, replays))) == 2


@gpu
def test_inference_with_the_first_replay_compared(replays, caplog):
    stock = build("bert").cuda()
    model = swapped_copy(stock, unpad=True, cuda_graph=True, check=True)
    ids = batch((7, 7))["input_ids"]
    with torch.inference_mode():
        for _ in range(CALLS_TO_RECORD):
            model(ids)
        replays.clear()
        torch.testing.assert_close(model(ids.flip(0)).logits, stock(ids.flip(0)).logits)
    assert len(replays) == 1
    assert not caplog.messages


@gpu
@slow
def test_lora_follows_its_switches(replays):
    config = peft.LoraConfig(r=4, target_modules=["query", "dense"], lora_dropout=0.2, init_lora_weights=False)
    models = pair(peft.get_peft_model(two_layers("bert"), config))

    def with_and_without(model):
        with torch.no_grad(), model.disable_adapter():
            reference = step(model, batch())
        return reference, step(model, batch())

    assert len(compare(models, with_and_without, replays)) == 1
    for _ in range(CALLS_TO_RECORD - 1):
        with torch.no_grad(), models[0].disable_adapter():
            step(models[0], batch())
    assert len(set(compare(models, with_and_without, replays))) == 2


def with_hidden_states(model):
    return step(model, batch(), output_hidden_states=True)


def with_checkpointing(model):
    model.gradient_checkpointing_enable()
    return step(model, batch())


def with_a_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: out * 2)
    return step(model, batch())


def with_a_cache(model):
    inputs = batch()
    return model(inputs["input_ids"], inputs["attention_mask"]).past_key_values.layers[0].keys


@gpu
@slow
@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (with_hidden_states, "records"),
        (with_checkpointing, "checkpointed"),
        (with_a_hook, "hooks"),
        (with_a_cache, "KV"),
    ],
)
def test_what_a_graph_would_miss_runs_eagerly_and_is_logged_once(program, reason, replays, caplog):
    models = pair(build("llama"))
    assert not compare(models, lambda model: [program(model) for _ in range(3)], replays)
    assert sum(reason in message for message in caplog.messages) == 1


@gpu
@slow
def test_a_changed_rate_voids_the_graph_and_restore_frees_it(replays):
    models = pair(build("bert"))
    for model in models:
        model.bert.encoder.layer[0].output.dropout.p = 0.5
    assert not compare(models, lambda model: step(model, batch()), replays)

    def reserved_bytes():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    graphed = models[0]
    for twin in copy.deepcopy(graphed), pickle.loads(pickle.dumps(graphed)):
        assert not stack.graphs_of(twin.bert).lanes
    pool_bytes = stack.graphs_of(graphed.bert).lanes[0].pool.reserved_bytes
    before = reserved_bytes()
    ff.restore(graphed)
    assert reserved_bytes() <= before - pool_bytes < before


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@gpu
@slow
def test_ddp_reduces_each_replayed_gradient_once(one_rank, replays):
    def doubled(calls, bucket):
        """In the place of the all-reduce."""
        calls.append(bucket.buffer().numel())
        future = torch.futures.Future()
        future.set_result(bucket.buffer() * 2)
        return future

    model = build("bert").cuda().train()
    models = [swapped_copy(model, unpad=True, cuda_graph=cuda_graph) for cuda_graph in (True, False)]
    models = [nn.parallel.DistributedDataParallel(each, init_sync=False) for each in models]
    calls = [], []
    for each, own in zip(models, calls, strict=True):
        each.register_comm_hook(own, doubled)
    assert compare(models, lambda model: [step(model, batch()) for _ in range(CALLS_TO_RECORD + 1)], replays)
    assert sum(calls[0]) == sum(calls[1]) > 0


@gpu
@slow
def test_under_fsdp_it_runs_eagerly(one_rank, replays, caplog):
    models = pair(build("bert"))
    mesh = dist.init_device_mesh("cuda", (1,))
    for module in [*models[0].bert.encoder.layer, models[0]]:
        fully_shard(module, mesh=mesh)
    replays.clear()
    losses = []
    for model in models:
        torch.manual_seed(1)
        losses.append(step(model, batch()))
    torch.testing.assert_close(*losses)
    assert not replays
    assert ["FSDP" in message for message in caplog.messages] == [True]


def training_options(folder):
    return {
        "output_dir": folder,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "optim": "sgd",
        "save_strategy": "no",
        "dataloader_pin_memory": False,
    }


def logged_losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@gpu
@slow
def test_trainers_losses(replays, tmp_path):
    inputs = batch((7, 5, 6, 7), device="cpu")
    rows = [{name: value[row] for name, value in inputs.items()} for row in range(4)]
    losses = []
    for cuda_graph in True, False:
        model = swapped_copy(build("bert"), unpad=True, cuda_graph=cuda_graph)
        arguments = transformers.TrainingArguments(
            max_steps=4, gradient_accumulation_steps=2, **training_options(tmp_path)
        )
        losses.append(logged_losses(transformers.Trainer(model, arguments, train_dataset=rows[:3] + rows[1:2])))
    assert len(replays) >= 3
    torch.testing.assert_close(*losses, rtol=1e-5, atol=1e-5)


@gpu
@slow
@pytest.mark.parametrize("loss_name", ["MultipleNegativesRankingLoss", "CachedMultipleNegativesRankingLoss"])
def test_the_losses_of_sentence_transformers_trainer(loss_name, replays, tmp_path):
    """Each step has two forward passes. The cached loss replays them without gradients, and repeats them eagerly."""
    library = pytest.importorskip("sentence_transformers")
    import datasets
    from sentence_transformers.sentence_transformer import losses

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(tmp_path)
    transformers.BertModel(build("bert").config).save_pretrained(tmp_path)
    data = datasets.Dataset.from_dict({"anchor": ["a b c d e", "b c f"], "positive": ["e d c", "f a b c d"]})
    found = []
    for cuda_graph in True, False:
        no_downloads = {"local_files_only": True, "model_kwargs": {"use_kernels": False}}
        model = library.SentenceTransformer(str(tmp_path), device="cuda", **no_downloads)
        ff.swap(model, unpad=True, cuda_graph=cuda_graph, check=False)
        arguments = library.SentenceTransformerTrainingArguments(max_steps=4, **training_options(str(tmp_path)))
        loss = getattr(losses, loss_name)(model)
        found.append(logged_losses(library.SentenceTransformerTrainer(model, arguments, train_dataset=data, loss=loss)))
    assert len(replays) >= 4
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-5)


@gpu
@pytest.mark.parametrize(("family", "is_packed"), [("bert", True), ("bloom", False)])
def test_without_it_small_inference_is_packed_only_on_the_blocks(family, is_packed, packed_layers):
    model = swapped_copy(build(family).cuda(), unpad=True)
    inputs = batch()
    with torch.no_grad():
        hidden = model.base_model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).last_hidden_state
    assert bool(packed_layers) == is_packed
    assert torch.equal(hidden.any(-1), inputs["attention_mask"].bool())
