import copy
import inspect

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusedformer as ff
from tests.adapters.models import assert_same, fused_functions_behind, kernels_in, swapped_copy
from tests.helpers import DEVICE, OpCalls, all_pairs, describe, kernels_running, randn

ALL_KERNELS = {"attention", "norm", "ffn"}


def prepared(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return module.to(DEVICE)


def sequence(length, width=32, layout="batch first"):
    return randn(*{"batch first": (2, length), "length first": (length, 2), "unbatched": (length,)}[layout], width)


def mask_of(kind, *shape):
    """Key 0 is never hidden."""
    if kind == "float":
        return randn(*shape)
    return None if kind is None else (torch.rand(shape).to(DEVICE) < 0.4).index_fill(-1, torch.tensor(0).to(DEVICE), 0)


def causal_mask(length):
    return nn.Transformer.generate_square_subsequent_mask(length, DEVICE)


def whole(output):
    return output


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize(
    "case",
    all_pairs(
        layout=["batch first", "length first", "unbatched"],
        source=["self", "cross", "distinct", "kdim"],
        padding=[None, "bool", "float"],
        mask=[None, "bool", "float"],
        per_head=[False, True],
        bias=[False, True],
    ),
    ids=describe,
)
def test_attention(case, launches):
    layout, source = case["layout"], case["source"]
    widths = {"kdim": 24, "vdim": 40} if source == "kdim" else {}
    attention = prepared(
        nn.MultiheadAttention(32, 2, bias=case["bias"], batch_first=layout != "length first", **widths)
    )

    class Caller(nn.Module):
        def forward(self, query, key=None, value=None, **masks):
            key = query if key is None else key
            return self.attention(query, key, key if value is None else value, need_weights=False, **masks)[0]

    stock = Caller()
    stock.attention = attention
    keys, batch = 5 if source == "self" else 7, () if layout == "unbatched" else (2,)
    inputs = {
        "query": sequence(5, 32, layout),
        "key": None if source == "self" else sequence(keys, attention.kdim, layout),
        "value": None if source in ("self", "cross") else sequence(keys, attention.vdim, layout),
        "key_padding_mask": mask_of(case["padding"], *batch, keys),
        "attn_mask": mask_of(case["mask"], *[4 if batch else 2] * case["per_head"], 5, keys),
    }
    assert_same(swapped_copy(stock), stock, inputs, whole)


@pytest.mark.parametrize("padding", [None, "float"])
def test_the_causal_hint_counts_where_it_does_in_torch(padding, launches):
    stock, x = prepared(nn.MultiheadAttention(32, 2, batch_first=True)), sequence(5)
    options = {"attn_mask": randn(5, 5), "key_padding_mask": mask_of(padding, 2, 5), "is_causal": True}
    ours, theirs = (module(x, x, x, need_weights=False, **options)[0] for module in (swapped_copy(stock), stock))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("options", "need_weights"), [({}, True), ({"add_bias_kv": True}, False), ({"add_zero_attn": True}, False)]
)
def test_attention_beyond_the_kernels_is_torchs(options, need_weights):
    x = sequence(5)
    stock, fused = (library.MultiheadAttention(32, 2, device=DEVICE, **options) for library in (nn, ff.nn))
    fused.load_state_dict(stock.state_dict())
    with kernels_running():
        ours, theirs = (module(x, x, x, need_weights=need_weights) for module in (fused, stock))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize(
    "fault",
    [
        {"is_causal": True},
        {"attn_mask": torch.zeros(5, 4)},
        {"attn_mask": torch.zeros(2, 5, 5)},
        {"attn_mask": torch.zeros(5, 5).long()},
        {"key_padding_mask": torch.zeros(5, 2).bool()},
        {"key": torch.zeros(2, 4, 32)},
        {"query": torch.zeros(2, 5, 16)},
    ],
    ids=lambda fault: next(iter(fault)),
)
def test_bad_attention_calls_get_torchs_error(fault):
    x, messages = sequence(5), []
    arguments = {"query": x, "key": x, "value": x, "need_weights": False}
    arguments |= {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in fault.items()}
    for library in (nn, ff.nn):
        with kernels_running(), pytest.raises((AssertionError, RuntimeError)) as error:
            library.MultiheadAttention(32, 2, batch_first=True, device=DEVICE)(**arguments)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


@pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:Support for mismatched")
@pytest.mark.parametrize(
    "case",
    all_pairs(
        norm_first=[False, True],
        batch_first=[False, True],
        activation=["relu", "gelu"],
        bias=[False, True],
        training=[False, True],
        autocast=[None, torch.bfloat16],
    ),
    ids=describe,
)
def test_transformer(case, launches):
    options = {name: value for name, value in case.items() if name not in ("training", "autocast")}
    near_kink = case["autocast"] and case["activation"] == "relu"  # where one rounding flips a gradient
    options["bias"] = options["bias"] or bool(near_kink)
    stock = prepared(nn.Transformer(32, 2, 1, 1, 48, dropout=0.0, **options)).train(case["training"])
    for layer in (*stock.encoder.layers, *stock.decoder.layers) if near_kink else ():
        layer.linear1.bias.data.copy_(torch.tensor([8.0, -8.0]).repeat(24))
    layout, padding = "batch first" if case["batch_first"] else "length first", mask_of("bool", 2, 7)
    inputs = {"src": sequence(7, 32, layout), "tgt": sequence(5, 32, layout), "tgt_mask": causal_mask(5).isinf()}
    inputs |= {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    assert_same(swapped_copy(stock), stock, inputs, whole, case["autocast"])
    assert kernels_in(launches) == ALL_KERNELS


def encoder(library=nn, **options):
    layer = library.TransformerEncoderLayer(32, 2, 48, **{"dropout": 0.0, "batch_first": True} | options)
    return prepared(library.TransformerEncoder(layer, 1, library.LayerNorm(32)))


def test_the_encoder_keeps_masks_compact(launches):
    stock, x = encoder(), sequence(5)
    model = swapped_copy(stock)
    for masks in ({"mask": causal_mask(5).isinf()}, {"src_key_padding_mask": mask_of("bool", 2, 5)}):
        with OpCalls() as calls:
            out = model(x, **masks)
        torch.testing.assert_close(out, stock(x, **masks))
        (arguments,) = [arguments for op, arguments in calls.ours() if "attention" in str(op)]
        assert [arguments[index] for index in (1, 2, 3, 5)] == [None] * 4  # stacked, and no bias or dense mask


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_inference_keeps_torchs_values_at_padding(launches):
    stock, x = encoder().eval(), sequence(5)
    padding = torch.arange(5, device=DEVICE) >= torch.tensor([[5], [3]], device=DEVICE)
    with torch.no_grad():
        for masks in ({"src_key_padding_mask": padding}, {}):
            torch.testing.assert_close(swapped_copy(stock)(x, **masks), stock(x, **masks))
    assert kernels_in(launches) == ALL_KERNELS


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("norm_first", [False, True])
def test_each_dropout_acts_where_it_did(norm_first, launches):
    stock = prepared(nn.Transformer(32, 2, 1, 1, 48, dropout=0.0, norm_first=norm_first, batch_first=True))
    inputs = sequence(7), sequence(5)
    for name, module in stock.named_modules():
        if isinstance(module, nn.Dropout | nn.MultiheadAttention):
            dropping = copy.deepcopy(stock)
            setattr(dropping.get_submodule(name), "p" if isinstance(module, nn.Dropout) else "dropout", 1.0)
            with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):  # torch's fused kernels give NaN at a rate of 1
                torch.testing.assert_close(swapped_copy(dropping)(*inputs), dropping(*inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.LayerNorm(32),
        lambda: nn.LayerNorm(32, elementwise_affine=False),
        lambda: nn.RMSNorm(32, eps=1e-3),
        lambda: nn.RMSNorm(32, eps=1e-3, elementwise_affine=False),
    ],
)
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_norms(norm, autocast, launches):
    stock = prepared(nn.Sequential(nn.Linear(32, 32), norm()))
    assert_same(swapped_copy(stock), stock, {"input": sequence(5)}, whole, autocast)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rms_norms_default_eps(dtype, launches):
    x = randn(3, 32, dtype=dtype, scale=1e-3)
    torch.testing.assert_close(*(library.RMSNorm(32, device=DEVICE, dtype=dtype)(x) for library in (ff.nn, nn)))


def test_norms_beyond_the_kernels_are_torchs():
    x = sequence(5)
    with kernels_running() as launches:
        assert torch.equal(*(library.LayerNorm((5, 32), device=DEVICE)(x) for library in (ff.nn, nn)))
        with pytest.raises(RuntimeError, match="normalized_shape"):
            ff.nn.LayerNorm(16, elementwise_affine=False)(x)
    assert not launches


@pytest.mark.parametrize("name", ff.nn.__all__)
def test_signatures_are_torchs(name):
    def parameters(function):
        return [(parameter.name, parameter.default) for parameter in inspect.signature(function).parameters.values()]

    fused, stock = getattr(ff.nn, name), getattr(nn, name)
    assert issubclass(fused, stock)
    assert parameters(fused) == parameters(stock)
    assert parameters(fused.forward) == parameters(stock.forward)


def test_constructors_build_fused_models_with_torchs_weights(launches):
    models = []
    for library in (ff.nn, nn):
        torch.manual_seed(0)
        models.append(library.Transformer(32, 2, 1, 1, 48, 0.0, batch_first=True, device=DEVICE))
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), atol=0, rtol=0)
    x = sequence(5)
    torch.testing.assert_close(models[0](x, x), models[1](x, x))
    assert kernels_in(launches) == ALL_KERNELS


def test_a_subclass_of_ours_keeps_its_overrides(launches):
    def halving(library):
        class Layer(library.TransformerEncoderLayer):
            def _ff_block(self, x):
                return super()._ff_block(x) / 2

        torch.manual_seed(0)
        return Layer(32, 2, 48, 0.0, device=DEVICE)

    x = sequence(5)
    torch.testing.assert_close(halving(ff.nn)(x), halving(nn)(x))


def test_a_hook_on_attention_gets_torchs_masks(launches):
    def favour_near_keys(module, args, kwargs):
        return args, kwargs | {"attn_mask": kwargs["attn_mask"] + torch.eye(5, device=DEVICE)}

    stock, x, mask = encoder(), sequence(5), mask_of("bool", 5, 5)
    stock.layers[0].self_attn.register_forward_pre_hook(favour_near_keys, with_kwargs=True)
    torch.testing.assert_close(swapped_copy(stock)(x, mask), stock(x, mask))
    assert kernels_in(launches) == ALL_KERNELS


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("cls", "method"),
    [
        (nn.MultiheadAttention, "forward"),
        (nn.TransformerEncoderLayer, "forward"),
        (nn.TransformerEncoderLayer, "_ff_block"),
        (nn.TransformerEncoder, "forward"),
        (nn.LayerNorm, "forward"),
        (nn.Linear, "forward"),
    ],
)
def test_a_patch_of_torchs_class_is_honoured(cls, method, when, monkeypatch):
    stock, x, original = encoder(), sequence(5), getattr(cls, method)
    model = swapped_copy(stock)
    monkeypatch.setattr(cls, method, lambda self, x, *args, **kwargs: original(self, x.flip(1), *args, **kwargs))
    with kernels_running():
        torch.testing.assert_close((swapped_copy(stock) if when == "before" else model)(x), stock(x))


def test_fx_still_treats_the_layers_as_leaves():
    stock = prepared(nn.Sequential(nn.LayerNorm(32), encoder().layers[0], encoder()))
    graphs = [torch.fx.symbolic_trace(model).code for model in (swapped_copy(stock), stock)]
    assert graphs[0] == graphs[1]


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
def test_a_layer_is_one_autograd_function(norm_first, batch_first, launches):
    layer = ff.nn.TransformerDecoderLayer(32, 2, 48, norm_first=norm_first, batch_first=batch_first, device=DEVICE)
    out = layer(sequence(2), sequence(2))
    assert out.is_contiguous()
    assert fused_functions_behind(out) == [3]


def test_per_sample_gradients():
    stock, x = prepared(nn.LayerNorm(32)), sequence(5)

    def gradients(model):
        loss = torch.func.grad(lambda weights, rows: functional_call(model, weights, rows).square().sum())
        return torch.vmap(loss, (None, 0))(dict(model.named_parameters()), x)

    with kernels_running():
        torch.testing.assert_close(gradients(swapped_copy(stock)), gradients(stock))


@pytest.mark.parametrize("shape", [(0, 5, 32), (2, 0, 32)])
def test_empty_input(shape):
    with kernels_running():
        assert encoder(ff.nn)(randn(*shape)).shape == shape


def test_compiles_as_one_graph(launches):
    stock, x, padding = encoder(), sequence(5), mask_of("bool", 2, 5)
    compiled = torch.compile(swapped_copy(stock), fullgraph=True, backend="aot_eager")
    outputs = [model(x, src_key_padding_mask=padding) for model in (compiled, stock)]
    torch.testing.assert_close(
        *[(out, torch.autograd.grad(out.square().sum(), x)) for out in outputs], atol=1e-4, rtol=0
    )
    assert kernels_in(launches) == ALL_KERNELS
