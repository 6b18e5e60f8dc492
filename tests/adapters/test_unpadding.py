"""`swap(unpad=True)` changes nothing at real tokens, and does only their work."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import fusedformer as ff
from fusedformer.adapters.unpadding import stack
from tests.adapters.models import build, enable_checkpointing, swapped_copy
from tests.adapters.padded import assert_same_step, examples, mask_of, real_outputs, step, two_layers
from tests.helpers import DEVICE

ENCODERS = ["bert", "roberta", "xlm-roberta", "distilbert", "electra", "modernbert"]
DECODERS = ["llama", "mistral", "qwen2", "qwen3", "phi3", "smollm3", "gemma", "gpt2", "bert decoder"]
SEQ2SEQ = ["bart", "marian", "mbart", "m2m100", "pegasus", "t5", "gated t5", "mt5"]
ONE_OF_EACH = ["bert", "modernbert", "qwen3", "gpt2", "bart", "t5"]


def check_family(family, padding, packed_layers):
    stock = two_layers(family)
    inputs = examples(stock, padding, decoder_mask=padding != "right")
    model = swapped_copy(stock, unpad=True)
    if (family, padding) == ("mt5", "right"):  # here the stock code's own rounding in fp32 is past the tolerance
        stock.double()
    assert_same_step(model, stock, inputs)
    if padding == "empty row" and family in SEQ2SEQ:
        assert not packed_layers
    else:
        assert packed_layers[:2] == [inputs["attention_mask"].sum()] * 2
        assert packed_layers[2:] == [real_outputs(inputs).sum()] * (2 if family in SEQ2SEQ else 0)


@pytest.mark.parametrize(
    ("family", "padding"),
    [
        pytest.param(family, padding, marks=() if family in ONE_OF_EACH or padding == "right" else pytest.mark.slow)
        for family in ENCODERS + DECODERS + SEQ2SEQ
        for padding in ["right", "left", "holes", "empty row"]
    ],
)
def test_loss_outputs_and_gradients_are_stocks(family, padding, packed_layers):
    with ff.backend("torch"):
        check_family(family, padding, packed_layers)


@pytest.mark.parametrize(
    ("family", "padding"),
    [
        pytest.param(
            family, padding, marks=() if family in ("bert", "qwen3", "t5") and padding == "left" else pytest.mark.slow
        )
        for family in ENCODERS + DECODERS + SEQ2SEQ
        for padding in (["right", "left", "holes", "empty row"] if family in ONE_OF_EACH else ["left"])
    ],
)
def test_the_same_through_the_kernels(family, padding, packed_layers, launches):
    with sdpa_kernel(SDPBackend.MATH):  # torch's fused backward is wrong for a row that T5's finite mask hides whole
        check_family(family, padding, packed_layers)


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_autocast(family, packed_layers):
    stock = two_layers(family)
    inputs = examples(stock)
    with torch.autocast(DEVICE, torch.bfloat16):
        ours, theirs = (model(**inputs) for model in (swapped_copy(stock, unpad=True), stock))
    assert packed_layers
    assert ours.logits.dtype == theirs.logits.dtype
    exact, real = stock(**inputs).logits, real_outputs(inputs)
    assert (ours.logits - exact)[real].norm() < 2 * (theirs.logits - exact)[real].norm()


@pytest.mark.parametrize("family", ["bert", "gpt2", "mbart", "t5"])
def test_hidden_states_keep_their_shape_and_are_zero_at_padding(family):
    stock = two_layers(family)
    stock = stock.get_encoder() if stock.config.is_encoder_decoder else stock.base_model
    inputs = examples(two_layers("bert"), "left")
    del inputs["labels"]
    model, real = swapped_copy(stock, unpad=True), inputs["attention_mask"].bool()
    ours, theirs = (m(**inputs, output_hidden_states=True) for m in (model, stock))
    assert len(ours.hidden_states) == len(theirs.hidden_states) == 3
    for mine, other in zip(ours.hidden_states[1:], theirs.hidden_states[1:], strict=True):
        torch.testing.assert_close(mine, other * real[..., None], atol=2e-5, rtol=1e-4)
    as_tuple = model(**inputs, return_dict=False)  # the recording hooks stay, idle
    assert type(as_tuple) is tuple
    torch.testing.assert_close(as_tuple[0], ours.last_hidden_state)


@pytest.mark.parametrize("family", ["bert", "llama", "t5"])
def test_matmuls_do_only_the_real_tokens_work(family):
    def flops(model, inputs):
        with FlopCounterMode(display=False) as counter:
            step(model, inputs)
        counts = counter.get_flop_counts()["Global"]
        return counts.get(torch.ops.aten.mm, 0) + counts.get(torch.ops.aten.addmm, 0)

    stock = two_layers(family).train()
    inputs = examples(stock)
    needed = 0
    for row, length in enumerate(inputs["attention_mask"].sum(1)):
        labels = inputs["labels"][row : row + 1, : real_outputs(inputs)[row].sum()]
        needed += flops(stock, {"input_ids": inputs["input_ids"][row : row + 1, :length], "labels": labels})
    assert flops(stock, inputs) > 1.4 * needed
    assert 0.9 * needed < flops(swapped_copy(stock, unpad=True, fuse_loss=True), inputs) < 1.1 * needed


@pytest.mark.parametrize("family", ["bert", "llama", "t5"])
def test_a_label_on_padding_runs_padded(family, packed_layers):
    stock = two_layers(family)
    inputs = examples(stock, "left", decoder_mask=True)
    labels = inputs["labels"]
    labels[2, 5 if family == "llama" else 0] = 9  # Llama predicts its first real token from the last pad
    assert_same_step(swapped_copy(stock, unpad=True), stock, inputs)
    assert len(packed_layers) == (2 if family == "t5" else 0)


@pytest.mark.parametrize("padding", ["right", "left"])
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "electra", "modernbert", "llama", "gpt2"])
def test_classifiers(family, padding, packed_layers):
    stock = two_layers(family, "ForSequenceClassification")
    inputs = examples(stock, padding) | {"labels": torch.tensor([0, 1, 1], device=DEVICE)}
    assert_same_step(swapped_copy(stock, unpad=True), stock, inputs)
    assert bool(packed_layers) == (padding == "right" or family in DECODERS)


def test_a_decoders_classifier_that_reads_padding_runs_padded(packed_layers):
    stock = two_layers("llama", "ForSequenceClassification", pad_token_id=1)  # but the batch is padded with 0
    inputs = examples(stock) | {"labels": torch.tensor([0, 1, 1], device=DEVICE)}
    assert_same_step(swapped_copy(stock, unpad=True), stock, inputs)
    assert not packed_layers


def test_electras_discriminator_masks_its_own_loss(packed_layers):
    stock = two_layers("electra", "ForPreTraining")
    inputs = examples(stock)
    inputs["labels"] = inputs["input_ids"] % 2
    torch.testing.assert_close(swapped_copy(stock, unpad=True)(**inputs).loss, stock(**inputs).loss)
    assert packed_layers


def test_multiple_choice(packed_layers):
    stock = two_layers("roberta", "ForMultipleChoice")
    inputs = {name: value[None] for name, value in examples(stock).items()} | {"labels": torch.tensor([1]).to(DEVICE)}
    assert_same_step(swapped_copy(stock, unpad=True), stock, inputs)
    assert packed_layers


def test_the_report_says_which_stacks_are_unpadded():
    def rows(model):
        return {entry.path: entry.reason for entry in ff.swap(model, unpad=True).entries if entry.part == "unpadding"}

    assert rows(build("t5")) == {"encoder": None, "decoder": None}
    assert rows(nn.ModuleDict({"text": build("bert").bert})) == {"text": None}
    assert "softmax over padded" in rows(two_layers("bert", "ForQuestionAnswering"))[""]
    assert "no model of transformers" in rows(nn.TransformerEncoderLayer(32, 2))[""]


@pytest.mark.parametrize(
    "change",
    [
        {"use_cache": True},
        {"output_attentions": True},
        {"logits_to_keep": 2, "labels": None},
        {"attention_mask": mask_of("right").bool()[:, None, None]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_calls_that_cannot_be_served_run_padded(change, packed_layers):
    stock = two_layers("llama", attn_implementation="eager" if "output_attentions" in change else "sdpa")
    inputs = examples(stock) | change
    ours, theirs = (model(**inputs) for model in (swapped_copy(stock, unpad=True), stock))
    torch.testing.assert_close((ours.logits, ours.attentions), (theirs.logits, theirs.attentions), atol=2e-5, rtol=1e-4)
    assert not packed_layers


@pytest.mark.parametrize("family", ["llama", "bart", "t5"])
def test_generation(family):
    stock = two_layers(family)
    inputs = examples(stock, "left") | {"labels": None, "max_new_tokens": 3, "min_new_tokens": 3}
    inputs |= {"return_dict_in_generate": True, "output_logits": True}
    del inputs["labels"]
    ours, theirs = (model.generate(**inputs).logits for model in (swapped_copy(stock, unpad=True), stock))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_the_cache_that_a_decoder_makes_by_default_can_be_continued(family, packed_layers):
    stock = two_layers(family)
    inputs = examples(stock, "left" if family == "t5" else "right")
    del inputs["labels"]
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    if family == "t5":
        first, second = inputs | {"decoder_input_ids": ids[:, -2:]}, inputs | {"decoder_input_ids": ids[:, -1:]}
    else:
        first, second = inputs, {"input_ids": ids[:, -1:], "attention_mask": torch.cat([mask, mask[:, -1:]], 1)}
    ours, theirs = (
        model(**second, past_key_values=model(**first).past_key_values).logits
        for model in (swapped_copy(stock, unpad=True), stock)
    )
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)
    assert packed_layers


def test_a_decoder_without_a_mask_drops_only_unlabelled_trailing_pads(packed_layers):
    stock = two_layers("llama")
    inputs = examples(stock)
    mask = inputs.pop("attention_mask").bool()
    inputs["labels"][0, 3:] = -100  # real tokens, whose logits someone may want
    inputs["labels"][1, 4] = 0  # the end token, which is also the pad
    ours, theirs = (model(**inputs) for model in (swapped_copy(stock, unpad=True), stock))
    torch.testing.assert_close((ours.loss, ours.logits[mask]), (theirs.loss, theirs.logits[mask]), atol=2e-5, rtol=1e-4)
    assert packed_layers == [mask.sum() + 1] * 2


def test_training_without_labels_keeps_what_predicts_a_real_token(packed_layers):
    """As when `Trainer` smooths labels, and so computes the loss itself."""
    model = swapped_copy(two_layers("llama"), unpad=True).train()
    for padding, layers in (("left", 0), ("right", 2)):
        model(**examples(model, padding) | {"labels": None})
        assert len(packed_layers) == layers


def test_a_decoder_that_is_told_not_to_be_causal(packed_layers):
    stock = two_layers("llama")
    model = swapped_copy(stock, unpad=True)
    for change in ({}, {}, {"is_causal": False}, {"is_causal": False}, {}):
        assert_same_step(model, stock, examples(stock) | change)
    assert len(packed_layers) == 10


def shift_tokens(module, arguments, output):
    return output.roll(1, 1)


def see_only_oneself(module, args, kwargs):
    return args, kwargs | {"attention_mask": torch.eye(7, dtype=torch.bool, device=DEVICE).expand(3, 1, 7, 7)}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("where", ["model.layers.0", "model.layers.1", "model.layers.1.mlp.down_proj"])
def test_a_stack_with_hooks_runs_padded(where, when, packed_layers):
    stock = two_layers("llama")
    model = swapped_copy(stock, unpad=True)
    for module in (model.get_submodule(where), stock.get_submodule(where)):
        if where.endswith("1"):
            module.register_forward_pre_hook(see_only_oneself, with_kwargs=True)
        else:
            module.register_forward_hook(shift_tokens)
    assert_same_step(model if when == "after" else swapped_copy(stock, unpad=True), stock, examples(stock))
    assert not packed_layers


@pytest.mark.parametrize("name", ["BertSelfAttention", "BertIntermediate", "BertLayer", "BertEncoder"])
def test_a_class_that_is_patched_after_the_swap_is_honoured(name, monkeypatch, packed_layers):
    stock = two_layers("bert")
    model, cls = swapped_copy(stock, unpad=True), getattr(transformers.models.bert.modeling_bert, name)
    original = cls.forward
    monkeypatch.setattr(cls, "forward", lambda self, x, *args, **kwargs: original(self, x.flip(1), *args, **kwargs))
    assert_same_step(model, stock, examples(stock))
    assert bool(packed_layers) == (name == "BertEncoder")  # which flips the tokens before any is dropped


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_gradient_checkpointing(family, reentrant, packed_layers):
    stock = two_layers(family, **{"dropout_rate": 0.0} if family == "t5" else {}).train()
    model = swapped_copy(stock, unpad=True, fuse_loss=True)
    enable_checkpointing(model, reentrant)
    assert_same_step(model, stock, examples(stock))
    assert len(packed_layers) == (8 if family == "t5" else 4)


@pytest.mark.parametrize("family", ["bert decoder", "gpt2"])
def test_cross_attention_that_is_added_to_a_decoder(family, packed_layers):
    stock = two_layers(family, add_cross_attention=True)
    inputs = examples(stock) | {"encoder_hidden_states": torch.randn(3, 4, 32).to(DEVICE)}
    assert_same_step(swapped_copy(stock, unpad=True), stock, inputs)
    assert packed_layers


def test_layerdrop_may_skip_the_last_layer(packed_layers):
    stock = two_layers("mbart", encoder_layerdrop=0.5, decoder_layerdrop=0.5, dropout=0.0).train()
    model, inputs = swapped_copy(stock, unpad=True), examples(stock)
    for seed in range(6):
        losses = []
        for twin in (model, stock):
            torch.manual_seed(seed)
            losses.append(twin(**inputs).loss)
        torch.testing.assert_close(*losses)
    assert 0 < len(packed_layers) < 24


@pytest.mark.parametrize(
    ("family", "targets"), [("bert", ["query", "dense"]), ("gpt2", ["c_attn"]), ("t5", ["q", "wo"])]
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_added_after_the_swap(family, targets, packed_layers):
    peft = pytest.importorskip("peft")
    stock = two_layers(family)
    inputs, models = examples(stock), []
    for model in (swapped_copy(stock, unpad=True), stock):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)))
    assert_same_step(*(model.eval() for model in models), inputs)
    assert packed_layers


def test_copies_stay_unpadded_and_restore_undoes_it(packed_layers):
    stock = two_layers("bart")
    model, inputs = swapped_copy(stock, unpad=True), examples(stock)
    ff.swap(model, unpad=True)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(twin.model.encoder) is type(model.model.encoder)
        assert_same_step(twin, stock, inputs)
    ff.restore(model)
    assert torch.equal(model(**inputs).logits, stock(**inputs).logits)
    assert len(packed_layers) == 8


def test_verify_compares_real_tokens_only():
    model = two_layers("bert")
    ff.swap(model, unpad=True, verify=examples(model))


def test_filler_rows_change_nothing(packed_layers):
    stock = two_layers("bert")
    inputs = {name: value.repeat(11, 1) for name, value in examples(stock).items()}
    assert_same_step(swapped_copy(stock, unpad=True), stock, inputs)
    assert packed_layers == [144, 144]  # for 143 tokens


def test_a_batch_without_padding_runs_the_stock_code():
    stock = two_layers("bert")
    inputs = examples(stock, "none")
    with ff.backend("torch"):
        assert torch.equal(swapped_copy(stock, unpad=True)(**inputs).logits, stock(**inputs).logits)


@pytest.mark.parametrize("family", ONE_OF_EACH)
@pytest.mark.parametrize("is_faster", [False, True])
def test_a_large_batch_without_padding_is_packed_only_for_a_faster_matmul(family, is_faster, packed_layers):
    stock = two_layers(family)
    inputs = examples(stock, "none", decoder_mask=True)
    with (
        ff.backend("torch"),
        mock.patch.multiple(stack, _LEAST_WORK_WORTH_THE_BLOCKS=1, outruns_torch=lambda weight: is_faster),
    ):
        assert_same_step(swapped_copy(stock, unpad=True), stock, inputs)
    assert bool(packed_layers) == is_faster


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(("family", "stacks"), [("llama", 1), ("t5", 2)])
def test_one_host_sync_for_each_stack(family, stacks):
    model = swapped_copy(two_layers(family), unpad=True, fuse_loss=True).train()
    inputs = examples(model)
    step(model, inputs)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as caught:
            step(model, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits = [warning for warning in caught if "called a synchronizing" in str(warning.message)]
    assert len(waits) == stacks


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compile(fullgraph):
    torch.compiler.reset()
    stock = two_layers("bert")
    model = swapped_copy(stock, unpad=True)
    model.compile(backend="aot_eager", fullgraph=fullgraph)
    inputs = examples(stock)
    ours, theirs = assert_same_step(model, stock, inputs)
    assert torch.allclose(ours.logits, theirs.logits, atol=1e-4) == fullgraph  # one graph runs padded


@pytest.mark.slow
def test_compiled_graphs_serve_batches_of_any_size(packed_layers):
    torch.compiler.reset()
    graphs, counts = [], []
    stock = two_layers("llama").train()
    model = swapped_copy(stock, unpad=True, fuse_loss=True)
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    for copies in (1, 2, 3, 4, 5):
        assert_same_step(model, stock, {name: value.repeat(copies, 1) for name, value in examples(stock).items()})
        counts.append(len(graphs))
    assert counts[2] == counts[4]
    assert len(packed_layers) == 2 * 5


@pytest.mark.slow
def test_ddp(tmp_path, packed_layers):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        stock = two_layers("bert")
        model = swapped_copy(stock, unpad=True)
        wrapped = nn.parallel.DistributedDataParallel(model)
        for padding in ("right", "none", "holes"):  # it fails at the next step if a gradient was never reduced
            ours, theirs = (step(twin, examples(stock, padding))[1].values() for twin in (wrapped, stock))
            torch.testing.assert_close(list(ours), list(theirs), atol=2e-5, rtol=1e-4)
    finally:
        torch.distributed.destroy_process_group()
    assert len(packed_layers) == 4


SENTENCES = ["Two dogs run across the wet grass.", "A child laughs.", "The old man repairs a red bicycle.", "Rain."]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("google-bert/bert-base-uncased", "ForMaskedLM"),
        (MINILM, "ForSequenceClassification"),
        ("sentence-transformers/all-mpnet-base-v2", "ForSequenceClassification"),
        ("google-t5/t5-small", "ForSeq2SeqLM"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "ForCausalLM"),
    ],
)
def test_real_weights(name, kind, packed_layers):
    model = getattr(transformers, f"AutoModel{kind}").from_pretrained(name, dtype=torch.float32).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    inputs = dict(tokenizer(SENTENCES, padding=True, return_tensors="pt").to(DEVICE))
    real = inputs["attention_mask"].bool()
    classifies = kind == "ForSequenceClassification"
    inputs["labels"] = torch.arange(4, device=DEVICE) % 2 if classifies else inputs["input_ids"].where(real, -100)
    theirs, their_gradients = step(model, inputs)
    ff.swap(model, unpad=True)
    ours, our_gradients = step(model, inputs)
    real = slice(None) if classifies else real
    torch.testing.assert_close((ours.loss, ours.logits[real]), (theirs.loss, theirs.logits[real]), atol=1e-3, rtol=1e-4)
    for key, expected in their_gradients.items():
        assert (our_gradients[key] - expected).norm() <= 1e-3 * expected.norm() + 1e-5, key
    assert set(packed_layers) == {inputs["attention_mask"].sum().item()}


@pytest.mark.slow
def test_trainer_logs_stocks_losses(tmp_path, packed_layers):
    tokenizer, logs = transformers.AutoTokenizer.from_pretrained(MINILM), []
    data = [dict(tokenizer(sentence)) | {"label": index % 2} for index, sentence in enumerate(SENTENCES * 4)]
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(
        MINILM, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    for model in (swapped_copy(stock, unpad=True), stock):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=6,
            per_device_train_batch_size=8,
            learning_rate=2e-4,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer)
        trainer.train()
        logs.append(torch.tensor([float(row["loss"]) for row in trainer.state.log_history[:-1]]))
    assert logs[1][-1] < 0.9 * logs[1][0]
    torch.testing.assert_close(*logs, rtol=1e-3, atol=0)
    assert len(packed_layers) == 6 * 6


@pytest.mark.slow
def test_sentence_transformers(packed_layers):
    model = pytest.importorskip("sentence_transformers").SentenceTransformer(MINILM, device=DEVICE)
    expected = model.encode(SENTENCES, convert_to_tensor=True)
    ff.swap(model, unpad=True)
    torch.testing.assert_close(model.encode(SENTENCES, convert_to_tensor=True), expected, atol=1e-5, rtol=0)
    assert len(packed_layers) == 6
