import pytest
import torch
from torch import nn

import fusedformer as ff
from tests.adapters.models import FAMILIES, RELATIVES, assert_same, batch, build, kernels_in, swapped_copy
from tests.helpers import DEVICE, OpCalls

ALL_KERNELS = {"attention", "norm", "ffn"}


@pytest.mark.parametrize("padding", [None, "left", pytest.param("right", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients(family, padding, launches):
    stock = build(family)
    assert_same(swapped_copy(stock), stock, batch(stock, padding))
    assert kernels_in(launches) == ALL_KERNELS


@pytest.mark.parametrize("family", FAMILIES)
def test_autocast(family, launches):
    stock = build(family)
    assert_same(swapped_copy(stock), stock, batch(stock, "right"), autocast=torch.bfloat16)
    assert kernels_in(launches) == ALL_KERNELS


@pytest.mark.parametrize("family", RELATIVES)
def test_relatives(family, launches):
    stock = build(family)
    assert_same(swapped_copy(stock), stock, batch(stock, "left"))
    assert kernels_in(launches) == ALL_KERNELS


@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.bfloat16), ("t5", torch.half), ("bart", torch.half)])
def test_half_precision_weights(family, dtype, launches):
    stock = build(family).to(dtype)
    if family == "t5":  # as from_pretrained leaves it
        for name, module in stock.named_modules():
            if name.endswith(".wo"):
                module.float()
    assert_same(swapped_copy(stock), stock, batch(stock, "right"))
    assert kernels_in(launches) == ALL_KERNELS


@pytest.mark.parametrize("family", ["bart", "whisper"])
def test_fp16_overflow_is_clamped(family, launches):
    stock = build(family).model.encoder.layers[0].half()
    with torch.no_grad():
        (stock.fc2 if family == "whisper" else stock.final_layer_norm).bias[0] = torch.inf
        x = torch.randn(1, 3, 32).to(DEVICE).half()
        out = swapped_copy(stock)(x, None)
        torch.testing.assert_close(out, stock(x, None), atol=0.02, rtol=0.01)
    assert out.max() == torch.tensor(64504).half()


@pytest.mark.parametrize("family", FAMILIES + RELATIVES)
def test_everything_is_fused(family):
    report = ff.swap(build(family), fuse_loss=family != "vit")
    assert not report.left
    assert {entry.part for entry in report.fused} >= {"attention", "norm", "add + norm", "feed-forward"}


@pytest.mark.parametrize(
    ("family", "adds"),
    {"bert": 2, "distilbert": 2, "gpt2": 2, "llama": 2, "t5": 5, "bart": 5, "whisper": 5, "vit": 2}.items(),
)
def test_adds_join_their_norms_and_masks_stay_compact(family, adds, launches):
    model = swapped_copy(build(family))
    inputs = batch(model, "right")
    if family == "t5":
        del inputs["decoder_attention_mask"]
    with torch.no_grad(), OpCalls() as calls:
        model(**inputs)
    ours = [(op.overloadpacket.__name__, arguments) for op, arguments in calls.ours()]
    assert sum(name == "norm_forward" and arguments[1] is not None for name, arguments in ours) == adds
    assert all(arguments[5] is None for name, arguments in ours if name == "attention_forward")
    assert not [name for name in calls.names() if "layer_norm" in name or "dot_product" in name]


def _dropout_sites(model):
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            yield module, "p"
        for name, value in vars(module).items():
            if name.endswith("dropout") and isinstance(value, float):
                yield module, name


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in ("bert", "gpt2") else pytest.mark.slow)
        for name in FAMILIES
        if name not in ("roberta", "marian")
    ],
)
def test_each_dropout_acts_where_it_did(family, launches):
    """A rate of 1 makes dropout deterministic, so each site can be compared by itself."""
    models = build(family).train(), swapped_copy(build(family)).train()
    sites = list(zip(*map(_dropout_sites, models), strict=True))
    inputs = batch(models[0])
    for chosen in sites:
        for pair in sites:
            for module, name in pair:
                setattr(module, name, float(pair is chosen))
        with torch.no_grad():
            torch.testing.assert_close(models[1](**inputs).logits, models[0](**inputs).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "bart", "marian", "whisper"])
@pytest.mark.slow
def test_generate(family, beams, cache, launches):
    stock = build(family)
    inputs = {name: value for name, value in batch(stock, "left").items() if not name.startswith("decoder")}
    options = {"num_beams": beams, "cache_implementation": cache, "max_new_tokens": 3, "min_new_tokens": 3}
    options |= {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
    ours, theirs = (model.generate(**inputs, **options) for model in (swapped_copy(stock), stock))
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)
    assert kernels_in(launches) == ALL_KERNELS


def test_gpt2_with_cross_attention(launches):
    stock = build("gpt2", add_cross_attention=True)
    inputs = batch(stock, "right") | {"encoder_hidden_states": torch.randn(2, 3, 32).to(DEVICE)}
    assert_same(swapped_copy(stock), stock, inputs)


def test_chunked_feed_forward(launches):
    stock = build("bert", chunk_size_feed_forward=1)
    with torch.no_grad():
        torch.testing.assert_close(swapped_copy(stock)(**batch(stock)).logits, stock(**batch(stock)).logits)


@pytest.mark.parametrize("family", ["llama", "t5", "bert"])
def test_hidden_states_are_still_recorded(family, launches):
    stock = build(family)
    with torch.no_grad():
        ours, theirs = (
            model(**batch(stock), output_hidden_states=True, use_cache=False)
            for model in (swapped_copy(stock, fuse_loss=True), stock)
        )
    assert any("hidden_states" in name for name in ours)
    torch.testing.assert_close(dict(ours), dict(theirs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_torch_backend_is_the_stock_code(family):
    """The same ops in the same order: the same bits, and no slower."""
    stock = build(family).train()
    traces = []
    for model in (stock, swapped_copy(stock)):
        inputs = batch(model)
        with ff.backend("torch"), OpCalls() as calls:
            model(**inputs)
        traces.append(calls.names())
    assert traces[0] == traces[1]
