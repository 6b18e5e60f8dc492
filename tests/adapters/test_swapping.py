"""What `swap` promises to leave as it was."""

import copy
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from torch import nn

import fusedformer as ff
from fusedformer.adapters.loss import logits
from fusedformer.adapters.parts import modules
from tests.adapters.models import attention_forwards, batch, build, enable_checkpointing, kernels_in, swapped_copy
from tests.helpers import DEVICE, kernels_running

ALL_KERNELS = {"attention", "norm", "ffn"}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def state_of(model):
    """All that a swap changes."""
    return [
        (type(module), sorted(vars(module)), getattr(getattr(module, "config", None), "_attn_implementation", None))
        for module in model.modules()
    ]


def loss_and_gradients(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return loss, [parameter.grad for parameter in model.parameters()]


def kernels_of(model):
    with kernels_running() as launches, torch.no_grad():
        model(**batch(model))
    return kernels_in(launches)


def test_only_that_instance_changes():
    model = build("gpt2")
    sibling = type(model)(model.config).to(DEVICE)
    assert sibling.config is model.config
    before = state_of(sibling)
    ff.swap(model, fuse_loss=True)
    assert state_of(sibling) == before
    assert kernels_of(sibling) == set()
    assert kernels_of(model) == ALL_KERNELS


def test_parameters_ties_keys_and_an_earlier_optimiser_stay(launches):
    stock, model = build("gpt2"), build("gpt2")
    optimisers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (stock, model)]
    parameters = list(model.parameters())
    ff.swap(model, fuse_loss=True)
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert model.lm_head.weight is model.transformer.wte.weight
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    for each, optimiser in zip((stock, model), optimisers, strict=True):
        loss_and_gradients(each, batch(stock, labels=True))
        optimiser.step()
    assert_close(model.state_dict(), stock.state_dict())


@pytest.mark.parametrize("options", [{}, {"attn_implementation": "eager"}])
@pytest.mark.parametrize("family", ["t5", "bert"])
def test_twice_is_harmless_and_restore_undoes_it(family, options):
    model = build(family, **options)
    before = state_of(model)
    report = ff.swap(model, fuse_loss=True)
    swapped = state_of(model)
    assert ff.swap(model, fuse_loss=True) == report
    assert state_of(model) == swapped != before
    ff.restore(model)
    assert state_of(model) == before
    assert kernels_of(model) == set()


def test_a_part_of_a_model_can_be_swapped(launches):
    stock, model = build("llama"), build("llama")
    ff.swap(model.model.layers[0])
    assert_close(model(**batch(stock, "left")).logits, stock(**batch(stock, "left")).logits)
    assert kernels_in(launches) == ALL_KERNELS


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_has_its_own_weights(duplicate, launches):
    stock = build("llama")
    model = swapped_copy(stock, fuse_loss=True)
    twin = duplicate(model)
    assert state_of(twin) == state_of(model)
    for parameter in model.parameters():
        parameter.detach().zero_()
    assert_close(twin(**batch(stock)).logits, stock(**batch(stock)).logits)
    assert kernels_in(launches) == ALL_KERNELS


@pytest.mark.slow
def test_a_pickle_loads_in_a_new_process(tmp_path):
    model = swapped_copy(build("gpt2"), fuse_loss=True)
    inputs = batch(model, "left")
    torch.save((model, inputs, model(**inputs).logits), tmp_path / "model.pt")
    script = "import sys, torch; m, x, y = torch.load(sys.argv[1], weights_only=False); assert m(**x).logits.equal(y)"
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt"], check=True)


@pytest.mark.parametrize("name", ["torch.nn", "sdpa", "eager"])
def test_a_model_that_0_1_0_swapped_and_pickled_loads(name, launches):
    model, x, expected = torch.load(Path(__file__).parent / "swapped_by_0.1.0.pt", DEVICE, weights_only=False)[name]
    for change in (lambda model: None, ff.swap, ff.restore):
        model = copy.deepcopy(model)
        change(model)
        assert_close(model(x)[0], expected)
    assert name == "torch.nn" or model.config._attn_implementation == name


@pytest.mark.parametrize("family", ["bert", "vit", "t5"])
def test_save_pretrained_writes_the_same_files(family, tmp_path):
    stock = build(family)
    files = []
    for name, model in (("ours", swapped_copy(stock, fuse_loss=True)), ("stock", stock)):
        model.save_pretrained(tmp_path / name)
        files.append({file.name: file.read_bytes() for file in (tmp_path / name).iterdir()})
    assert files[0] == files[1]


@pytest.mark.parametrize("family", ["bert", "llama", "t5", "gpt2"])
def test_hooks_added_later_fire_and_take_effect(family, launches):
    """A hook at each depth of the tree in turn, so that its parent has the choice of skipping it."""
    stock = build(family)
    models, inputs = (swapped_copy(stock), stock), batch(stock)
    for depth in {name.count(".") for name, _ in stock.named_modules()} - {0, 1}:
        results = []
        for model in models:
            called = set()

            def scale(name, called=called):
                return lambda _, __, out: called.add(name) or (out * 0.9 if torch.is_tensor(out) else None)

            chosen = {name: module for name, module in model.named_modules() if name.count(".") == depth}
            handles = [module.register_forward_hook(scale(name)) for name, module in chosen.items()]
            with torch.no_grad():
                results.append((model(**inputs).logits, called))
            for handle in handles:
                handle.remove()
        assert results[0][1] == results[1][1]
        assert_close(results[0][0], results[1][0])


def test_global_hooks_see_every_module(launches):
    stock, seen = build("llama"), []
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: seen[-1].add(type(module).__name__)):
        for model in (swapped_copy(stock), stock):
            seen.append(set())
            model(**batch(stock))
    assert seen[0] == seen[1]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "t5", "bert"])
def test_gradient_checkpointing_replays_dropout(family, reentrant, launches):
    model = swapped_copy(build(family), fuse_loss=True).train()
    inputs, results, counts = batch(model, "right", labels=True) | {"use_cache": False}, [], []
    for checkpointing in (False, True):
        if checkpointing:
            enable_checkpointing(model, reentrant)
        torch.manual_seed(0)
        results.append(loss_and_gradients(model, inputs))
        counts.append(attention_forwards(launches))
    assert_close(*results)
    assert counts[1] == 3 * counts[0] > 0


@pytest.mark.parametrize("lora_first", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "t5"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora(family, lora_first, launches):
    def with_lora(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))

    stock, model = with_lora(build(family)), build(family)
    model = with_lora(model) if lora_first else model
    ff.swap(model, fuse_loss=True)
    model = model if lora_first else with_lora(model)
    for each in (model, stock):
        each.eval().get_base_model().training = True
    inputs = batch(stock, "right", labels=True)
    assert_close(loss_and_gradients(model, inputs), loss_and_gradients(stock, inputs))
    assert model(**inputs).logits is None
    assert kernels_in(launches) == ALL_KERNELS


@pytest.mark.parametrize(
    ("family", "compiler"),
    [
        ("llama", "aot_eager"),
        *(pytest.param(family, "aot_eager", marks=pytest.mark.slow) for family in ("bert", "gpt2", "t5", "bart")),
        pytest.param("llama", "inductor", marks=pytest.mark.slow),
    ],
)
def test_compiles_as_one_graph(family, compiler, launches):
    torch.compiler.reset()
    stock = build(family)
    stock.training = True
    if family == "gpt2":
        stock.loss_type = "ForCausalLM"  # or transformers logs a warning, which one graph cannot hold
    model = torch.compile(swapped_copy(stock, fuse_loss=True), fullgraph=True, backend=compiler)
    inputs = batch(stock, "right", labels=True) | {"use_cache": False}
    assert_close(loss_and_gradients(model, inputs), loss_and_gradients(stock, inputs))
    assert model(**inputs).logits is None or family in ("bert", "t5", "bart")  # they build a CrossEntropyLoss
    assert kernels_in(launches) == ALL_KERNELS


@pytest.mark.parametrize("shard", ["blocks", "linears"])
def test_fully_shard_after_the_swap(shard, launches, tmp_path):
    from torch.distributed.fsdp import fully_shard

    stock = build("llama").train()
    model = swapped_copy(stock, fuse_loss=True)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store=store, rank=0, world_size=1)
    try:
        layer, mesh = model.model.layers[0], torch.distributed.init_device_mesh(DEVICE, (1,))
        for module in [layer.mlp.up_proj, layer.post_attention_layernorm] * (shard == "linears") + [layer, model]:
            fully_shard(module, mesh=mesh)
        inputs = batch(stock, "right", labels=True)
        loss, gradients = loss_and_gradients(model, inputs)
        assert_close((loss, [gradient.full_tensor() for gradient in gradients]), loss_and_gradients(stock, inputs))
        assert model(**inputs).logits is None
        with pytest.raises(TypeError, match="FSDPLlamaForCausalLM is derived from a fused class"):
            ff.restore(model)
    finally:
        torch.distributed.destroy_process_group()
    assert kernels_in(launches) == ALL_KERNELS


@pytest.mark.parametrize(
    "activation", ["gelu_fast", "gelu_python", "gelu_pytorch_tanh", "gelu_accurate", "relu", "silu", "swish"]
)
def test_activations(activation, launches):
    stock, x = build("gpt2", activation_function=activation).transformer.h[0].mlp, torch.randn(9, 32).to(DEVICE) * 3
    torch.testing.assert_close(swapped_copy(stock)(x), stock(x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(torch.jit|Lazy modules)")
def test_scripted_traced_compiled_and_lazy_parts_keep_working(launches):
    def mlp():
        return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))

    lazy = nn.Sequential(nn.LazyLinear(16), nn.ReLU(), nn.LazyLinear(8))
    script = getattr(torch.jit, "script", torch.fx.symbolic_trace)  # newer releases have dropped it
    parts = script(mlp()), torch.fx.symbolic_trace(mlp()), torch.compile(mlp(), backend="eager"), lazy
    model, x = nn.Sequential(*parts).to(DEVICE), torch.randn(3, 8).to(DEVICE)
    ff.swap(model, fuse_loss=True)
    ours = model(x)
    ff.restore(model)
    assert_close(ours, model(x))


def test_bad_arguments():
    with pytest.raises(ValueError, match="nothing to fuse in Sequential"):
        ff.swap(nn.Sequential(nn.Linear(2, 2)))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not str"):
        ff.swap("gpt2")
    with pytest.raises(TypeError, match="verify must be example inputs"):
        ff.swap(nn.LayerNorm(2), verify=True)
    norm = nn.LayerNorm((2, 2))
    with pytest.raises(ValueError, match="several axes"):
        ff.swap(norm)
    assert type(norm) is nn.LayerNorm


def test_verify_accepts_a_true_swap(launches):
    model = build("bart").train()
    ff.swap(model, fuse_loss=True, verify=batch(model, "right", labels=True))
    assert all(module.training for module in model.modules())
    assert kernels_in(launches) == ALL_KERNELS


def test_verify_runs_the_kernels_where_torch_has_a_shortcut(launches):
    layer = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True)
    ff.swap(nn.TransformerEncoder(layer, 1).to(DEVICE), verify=torch.randn(2, 5, 32).to(DEVICE))
    assert kernels_in(launches) == ALL_KERNELS
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("fault", ["output", "training loss"])
def test_verify_rolls_back(fault, launches, monkeypatch):
    place, name = (modules, "normalise") if fault == "output" else (logits, "linear_cross_entropy")
    right = getattr(place, name)
    monkeypatch.setattr(place, name, lambda *args, **kwargs: right(*args, **kwargs) * 1.1)
    model = build("bart")
    before, config = state_of(model), model.config
    with pytest.raises(RuntimeError, match=f"undone, because {fault}.* relative error"):
        ff.swap(model, fuse_loss=True, verify=batch(model, labels=True))
    assert state_of(model) == before
    assert model.config is config


def test_torch_models_need_neither_transformers_nor_triton():
    script = (
        "import sys, torch, fusedformer as ff; norm = torch.nn.LayerNorm(2); ff.swap(norm); ff.restore(norm); ff.nn;"
        "assert not {'transformers', 'triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
