"""Models that others have wrapped or changed, and what a swap must not leave behind."""

import copy
import gc
import pickle
import pickletools
import sys
import weakref
from unittest import mock

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrize

import fusedformer as ff
from tests.adapters.models import batch, build, kernels_in, swapped_copy
from tests.adapters.padded import assert_same_step, examples, two_layers
from tests.helpers import DEVICE, kernels_running, randn


def test_a_device_map_with_offloaded_weights(tmp_path, launches):
    two_layers("llama").save_pretrained(tmp_path / "model")
    places = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], DEVICE
    )
    model = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path / "model", device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "disk"
    )
    inputs = examples(model)
    with torch.no_grad():
        expected = model(**inputs).loss
        for change in (ff.swap, lambda model: ff.swap(model, unpad=True), ff.restore):
            change(model)
            torch.testing.assert_close(model(**inputs).loss, expected)
    assert kernels_in(launches) == {"attention", "norm", "ffn"}


@pytest.mark.parametrize("swaps_first", [False, True])
def test_mixed_precision_that_wraps_forward(swaps_first, packed_layers):
    model = two_layers("llama").train()
    if swaps_first:
        ff.swap(model, unpad=True, fuse_loss=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)  # it is one for the whole process
    model = accelerate.Accelerator(mixed_precision="bf16").prepare(model)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    if not swaps_first:
        ff.swap(model, unpad=True, fuse_loss=True)
    ours = model(**examples(model))
    assert ours.logits is None
    ff.restore(model)
    theirs = model(**examples(model))
    assert theirs.logits is not None
    torch.testing.assert_close(ours.loss, theirs.loss, atol=0, rtol=1e-2)
    assert len(packed_layers) == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_trl_gives_the_same_before_and_after_its_trainer_is_built(tmp_path, packed_layers):
    trl = pytest.importorskip("trl")
    datasets = pytest.importorskip("datasets")
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    data = datasets.Dataset.from_dict({"input_ids": [[5, 6, 7, 8, 9, 3], [4, 7, 9]]})
    settings = trl.SFTConfig(tmp_path, max_steps=2, save_strategy="no", bf16=False, gradient_checkpointing=False)
    losses = []
    for when in ("never", "before", "after"):
        model = two_layers("llama")
        if when == "before":
            ff.swap(model, unpad=True)
        trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
        if when == "after":
            report = ff.swap(model, unpad=True, fuse_loss=True)
            assert "loss" not in {entry.part for entry in report.fused}
        losses.append(trainer.train().training_loss)
    assert losses[1:] == pytest.approx(losses[:1] * 2, rel=1e-5)
    assert packed_layers == [9] * 8


def replica_of(model):
    """Torch's own `replicate`, with a copy in place of its broadcast to each GPU."""
    module = sys.modules["torch.nn.parallel.replicate"]
    with mock.patch.object(module, "_broadcast_coalesced_reshape", lambda xs, *_, **__: [[x.clone() for x in xs]]):
        return module.replicate(model, [0])[0]


@pytest.mark.parametrize("padding", ["right", "none"])
def test_a_replica_for_data_parallel(padding, packed_layers):
    stock = two_layers("llama")
    inputs = {name: value.repeat(13, 1) for name, value in examples(stock, padding).items()}
    ours, theirs = (replica_of(each)(**inputs).loss for each in (swapped_copy(stock, unpad=True), stock))
    torch.testing.assert_close(ours, theirs)
    assert packed_layers or padding == "none"


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
def test_pefts_norm_tuning(launches):
    stock = peft.get_peft_model(build("llama"), peft.LNTuningConfig(task_type="CAUSAL_LM"))
    assert_same_step(swapped_copy(stock), stock, examples(stock))


def test_a_parametrised_norm_is_left_alone_and_can_be_undone():
    model = nn.Sequential(nn.LayerNorm(16), nn.LayerNorm(16))
    parametrize.register_parametrization(model[0], "weight", nn.Softplus())
    assert [entry.path for entry in ff.swap(model).fused] == ["1"]
    parametrize.remove_parametrizations(model[0], "weight")
    assert not ff.swap(model).left


def test_a_deleted_model_is_freed():
    model = swapped_copy(build("llama"), unpad=True, fuse_loss=True, check=True).train()
    mlp = model.model.layers[0].mlp
    mlp.scaled = lambda x, mlp=mlp: x * mlp.hidden_size
    with kernels_running():
        model(**examples(model)).loss.backward()
    weight = weakref.ref(mlp.up_proj.weight)
    del model, mlp
    gc.collect()
    assert weight() is None


def test_a_rate_that_follows_a_schedule_keeps_nothing(launches):
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 16)).to(DEVICE)
    ff.swap(model)
    model(randn(2, 16))

    def objects_after(steps):
        for _ in range(steps):
            model[2].p += 1e-5
            model(randn(0, 16))
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(100)
    assert objects_after(300) - before < 100


def test_a_call_whose_arguments_keep_changing_is_given_up_on(packed_layers, caplog):
    model = swapped_copy(build("bert"), unpad=True)
    for step in range(20):
        model(**examples(model), num_items_in_batch=13.0 + step)
    assert len(packed_layers) == 16
    assert "its arguments keep changing" in caplog.text


def test_no_file_and_no_stock_class_gains_a_name(launches):
    def names():
        classes = {base for module in stock.modules() for base in type(module).__mro__[:-1]}
        files = {sys.modules[cls.__module__] for cls in classes}
        return {each: set(vars(each)) - {"__slotnames__", "__warningregistry__"} for each in classes | files}

    stock = build("gemma2").train()
    stock(**batch(stock, "right", labels=True))
    model = copy.deepcopy(stock)
    before = names()
    ff.swap(model, unpad=True, fuse_loss=True)
    model(**batch(stock, "right", labels=True))
    assert names() == before


@pytest.mark.parametrize("family", ["t5", "gemma2"])
def test_a_pickle_names_one_function_of_ours(family):
    model = swapped_copy(build(family), unpad=True, fuse_loss=True).train()
    model(**examples(model))
    strings = {argument for _, argument, _ in pickletools.genops(pickle.dumps(model)) if isinstance(argument, str)}
    assert {text for text in strings if "fusedformer" in text} == {"fusedformer"}
    assert "load_swapped_module" in strings
