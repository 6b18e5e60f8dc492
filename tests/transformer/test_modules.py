"""The model is made of ordinary modules: what people do to those works, in training and in generation."""

import copy
import datetime
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrize, prune

import fusedformer as ff
from tests.helpers import DEVICE
from tests.transformer.models import (
    build,
    gradients,
    padded,
    reference_for,
    sentences,
    talkative,
    tiny_config,
    translation_batch,
    uneven_batch,
)

LIMITS = {"min_new_tokens": 3, "max_new_tokens": 3}


def modules_of(model, *kinds):
    return [module for module in model.modules() if isinstance(module, kinds)]


def layers_of(model):
    return [(stack.layers, index) for stack in (model.encoder, model.decoder) for index in range(len(stack.layers))]


def assert_same_model(model, reference):
    """`reference` is a textbook model with the same changes. Greedy tokens are the argmax of its logits."""
    batch = uneven_batch()
    loss, expected = model(*batch), reference(*batch)
    torch.testing.assert_close(loss, expected)
    ours, theirs = gradients(model, loss), gradients(reference, expected)
    torch.testing.assert_close(list(ours.values()), list(theirs.values()), atol=1e-5, rtol=1e-4)
    tokens = model.generate(batch[0], **LIMITS)
    logits = reference(batch[0], torch.cat([batch[1][:, :1], tokens[:, :-1]], 1))
    logits[:, :, [model.config.pad_id, model.config.eos_id]] = -torch.inf
    assert torch.equal(tokens, logits.argmax(2))


@pytest.mark.parametrize("variant", ["gated", "pre-norm", "learned"])
def test_every_module_is_called_once_it_has_a_hook(backend, variant):
    model, batch, called = talkative(variant, num_decoder_layers=1), uneven_batch(), set()
    with ff.backend("torch"):
        expected = model(*batch), model.generate(batch[0], **LIMITS)
    modules = {module for module in model.modules() if not isinstance(module, nn.ModuleList)} - {model}
    for module in modules:
        module.register_forward_hook(lambda module, *_: called.add(module))
    torch.testing.assert_close(model(*batch), expected[0])
    assert called == modules
    called.clear()
    assert torch.equal(model.generate(batch[0], **LIMITS), expected[1])
    assert called == modules


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2


def parametrised(model):
    for module in modules_of(model, nn.Linear, nn.LayerNorm, nn.Embedding):
        parametrize.register_parametrization(module, "weight", Halved())


def pruned(model):
    for module in modules_of(model, nn.Linear, nn.Embedding):
        prune.l1_unstructured(module, "weight", 0.5)


def replaced(model):
    layer = model.decoder.layers[0]
    layer.cross_attention.kv = nn.Sequential(layer.cross_attention.kv, nn.Tanh())
    layer.feed_forward_norm = nn.Sequential(layer.feed_forward_norm, nn.Tanh())
    model.decoder.layers.append(copy.deepcopy(layer))


def with_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    targets = ["qkv", "q", "kv", "out", "up", "down"]
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False), model)
    model.requires_grad_()


@pytest.mark.parametrize("change", [parametrised, pruned, replaced, pytest.param(with_lora, marks=pytest.mark.slow)])
def test_changed_modules_act_as_in_the_reference(backend, change):
    model = talkative(num_decoder_layers=1)
    reference = reference_for(model)
    change(model)
    change(reference)
    assert_same_model(model, reference)


def compiled(layer):
    return torch.compile(layer, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, pytest.param(compiled, marks=pytest.mark.slow)])
def test_wrapped_layers(backend, wrap):
    torch.compiler.reset()
    model = talkative("rotary")
    reference = reference_for(model)
    for layers, index in layers_of(model):
        layers[index] = wrap(layers[index])
    assert_same_model(model, reference)


def test_generation_calls_a_forward_that_was_patched_on_the_class(monkeypatch):
    model, calls = talkative(num_decoder_layers=1), []
    kind = type(model.decoder.layers[0].cross_attention)
    monkeypatch.setattr(kind, "forward", lambda *args, stock=kind.forward: calls.append(1) or stock(*args))
    model.generate(padded([[3]]), **LIMITS)
    assert len(calls) == 3


def test_generation_uses_no_dropout_in_an_added_module():
    model, source = talkative(), padded(sentences([3, 4]))
    expected = model.generate(source)
    for layers, index in layers_of(model):
        layers[index].feed_forward.up = nn.Sequential(nn.Dropout(0.9), layers[index].feed_forward.up)
    assert torch.equal(model.generate(source), expected)


def test_inference_keeps_only_the_outputs_that_it_needs():
    model, outputs, alive = build(num_encoder_layers=4, cross_attention_layers=[1]), [], []
    for layer in model.encoder.layers:
        layer.register_forward_hook(lambda _, __, stream: outputs.append(weakref.ref(stream[0])))
    model.encoder.register_forward_hook(lambda *_: alive.extend(output() is not None for output in outputs))
    model.generate(padded([[3, 4]]), max_new_tokens=1)
    assert alive == [False, True, False, True]


def test_a_model_built_on_the_meta_device_can_be_initialised():
    with torch.device("meta"):
        model = ff.Transformer(tiny_config())
    model.to_empty(device=DEVICE).apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    assert not any(projection.bias.any() for projection in modules_of(model, nn.Linear))
    assert model(*uneven_batch()).isfinite()


def run_rank(rank, store):
    """The ranks' sentences end at different steps, yet each step gathers parameters from both."""
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2, timeout=timeout)
    mesh = dist.init_device_mesh("cpu", (2,))
    for sublayers in False, True:
        torch.manual_seed(0)
        whole = talkative("pre-norm", device="cpu")
        model, batch = (
            copy.deepcopy(whole),
            [ids.cpu() for ids in translation_batch(sentences([3, 4]), sentences([2, 2]))],
        )
        for layers, index in layers_of(model):
            for module in [layers[index].feed_forward] * sublayers + [layers[index]]:
                fully_shard(module, mesh=mesh)
        fully_shard(model, mesh=mesh)

        own, limit = [ids[rank, None] for ids in batch], 2 + 4 * rank
        for _ in range(2):
            for options in {"max_new_tokens": limit}, {"max_new_tokens": limit, "num_beams": 2}:
                assert torch.equal(model.generate(own[0], **options), whole.generate(own[0], **options))
            assert len(model.generate(own[0][:rank], max_new_tokens=3)) == rank
            for module, inputs in (model, own), (whole, batch):
                module(*inputs).backward()
                torch.optim.SGD(module.parameters(), 0.1).step()
                module.zero_grad()
        torch.testing.assert_close(
            {name: x.full_tensor() for name, x in model.state_dict().items()}, whole.state_dict()
        )
    dist.destroy_process_group()


@pytest.mark.slow
def test_training_and_generation_under_fsdp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (str(tmp_path / "store"),), 2)


def rescaled(model):
    model.decoder.layers[0].feed_forward_norm.eps = 0.5


def with_new_parameters(model):
    up = model.encoder.layers[0].feed_forward.up
    up.weight = nn.Parameter(-up.weight.detach())


def hooked(model):
    model.decoder.layers[0].cross_attention.kv.register_forward_hook(lambda _, __, out: -out)


@pytest.mark.parametrize("change", [rescaled, with_new_parameters, hooked, replaced, nn.Module.double])
def test_a_change_after_the_first_call_takes_effect(change):
    model = talkative(num_decoder_layers=1)
    reference = reference_for(model)
    assert_same_model(model, reference)
    change(model)
    change(reference)
    assert_same_model(model, reference)


def test_an_unchanged_layer_is_described_once():
    layer = talkative().decoder.layers[0]
    in_training = layer.train().sublayers(dropout=True)
    assert layer.eval().sublayers(dropout=True) is not in_training
    assert layer.train().sublayers(dropout=True) is in_training


@pytest.mark.slow
def test_lora_is_fused_in_training_and_drops_nothing_in_generation(launches):
    peft = pytest.importorskip("peft")
    model = talkative(num_decoder_layers=1)
    config = peft.LoraConfig(r=2, target_modules=["qkv", "kv", "up"], lora_dropout=0.9, init_lora_weights=False)
    peft.inject_adapter_in_model(config, model)
    source = padded(sentences([3, 4]))
    assert model.train().decoder.layers[0].sublayers(dropout=True).feed_forward.mlp.up.lora.dropout_p == 0.9
    assert torch.equal(model.train().generate(source, **LIMITS), model.eval().generate(source, **LIMITS))
