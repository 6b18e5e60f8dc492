"""The inputs with which PyTorch tests its own ops and modules, forward and backward, against PyTorch."""

import collections
import copy
import functools
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import fusedformer as ff
from tests.helpers import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]


@functools.cache
def databases():
    """Torch's lists of ops and modules by name. Importing them is slow, and freezes `torch.backends`' flags."""
    pytest.importorskip("expecttest")
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db
    return {info.full_name: info for info in op_db} | {info.name: info for info in module_db}


def op_samples(op, dtype):
    """Each sample's arguments, by the names that torch gives them."""
    info = databases().get(f"nn.functional.{op}")
    if info is None:
        pytest.skip(f"this version of torch has no {op}")
    names = ["query", "key", "value"] if "attention" in op else inspect.signature(getattr(F, op)).parameters
    torch.manual_seed(0)
    return [
        dict(zip(names, (sample.input, *sample.args), strict=False)) | sample.kwargs
        for sample in info.sample_inputs(DEVICE, dtype, requires_grad=True)
    ]


def layer_norm(input, normalized_shape, weight=None, bias=None, eps=1e-5):
    rows, weight, bias = (x if x is None else x.flatten(-len(normalized_shape)) for x in (input, weight, bias))
    return ff.add_layer_norm(rows, None, weight, bias, eps=eps).view(input.shape)


def rms_norm(input, normalized_shape, weight=None, eps=2**-23):  # torch's default is fp32's epsilon
    rows, weight = (x if x is None else x.flatten(-len(normalized_shape)) for x in (input, weight))
    return ff.add_rms_norm(rows, None, weight, eps=eps).view(input.shape)


def torchs(op):
    """At width 1 the true gradient is 0, and torch's fp32 layer_norm, which is our torch path too, gives 2e-4."""

    def in_fp32(input, normalized_shape, weight=None, bias=None, **options):
        wide = torch.promote_types(input.dtype, torch.float32)
        weight, bias = (x if x is None else x.to(wide) for x in (weight, bias))
        return F.layer_norm(input.to(wide), normalized_shape, weight, bias, **options).to(input.dtype)

    return in_fp32 if op == "layer_norm" else getattr(F, op)


def refusal(sample):
    """The error that a sample must get, if it is beyond our ops."""
    if sample.get("eps", 0) < 0:
        return "eps must not be negative"
    if "linear_weight" in sample and sample["linear_weight"].dim() > 2:
        return r"linear_weight has shape .*, expected \[classes, \d+\]"
    if "target" in sample and sample["target"].is_floating_point():
        return "target has dtype .*, expected torch.int64"
    return None


def with_known_dropout(ours, sample):
    """Torch's attention with the mask that `ours` draws, which an identity for the values reveals."""
    identity = torch.eye(sample["value"].shape[-2]).to(sample["value"]).expand(*sample["value"].shape[:-1], -1)

    def seeded(**arguments):
        torch.manual_seed(0)
        return ours(**arguments)

    keep = seeded(**sample | {"value": identity}) != 0
    visible = F.scaled_dot_product_attention(**sample | {"value": identity, "dropout_p": 0.0}) != 0
    assert 0.2 < keep[visible].float().mean() < 0.8

    def theirs(value, dropout_p, **arguments):
        weights = F.scaled_dot_product_attention(value=identity.to(value), **arguments)
        if value.shape[-3] != weights.shape[-3]:
            value = value.repeat_interleave(weights.shape[-3] // value.shape[-3], -3)
        return weights * keep / (1 - dropout_p) @ value

    return seeded, theirs


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("op", "ours", "matched", "refused"),
    [
        ("scaled_dot_product_attention", ff.scaled_dot_product_attention, 25, 0),
        ("layer_norm", layer_norm, 5, 1),
        ("rms_norm", rms_norm, 5, 1),
        ("cross_entropy", ff.cross_entropy, 11, 10),
        ("linear_cross_entropy", ff.linear_cross_entropy, *((20, 33) if torch.__version__ >= "2.16" else (36, 83))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ops(op, ours, matched, refused, dtype, running):
    tally = collections.Counter()
    for sample in op_samples(op, dtype):
        with running(op) as launches:
            if refusal(sample):
                with pytest.raises((TypeError, ValueError), match=f"{op}: {refusal(sample)}"):
                    ours(**sample)
                tally["refused"] += 1
                continue
            pair = with_known_dropout(ours, sample) if sample.get("dropout_p") else (ours, torchs(op))
            ff.testing.assert_accurate(*pair, sample)
        tally["matched"] += 1
        assert bool(launches) == running.kernels or next(iter(sample.values())).numel() == 0
    assert tally["matched"] >= matched  # on a GPU, torch adds samples
    assert tally["refused"] == refused


def module_samples(name):
    """Each sample's stock and fused modules, and its arguments by name."""
    info = databases()[f"nn.{name}"]
    torch.manual_seed(0)
    for sample in info.module_inputs_func(info, device=DEVICE, dtype=torch.float32, requires_grad=True, training=True):
        made, called = sample.constructor_input, sample.forward_input
        stock, fused = (getattr(library, name)(*copy.deepcopy(made.args), **made.kwargs) for library in (nn, ff.nn))
        arguments = inspect.signature(stock.forward).bind(*called.args, **called.kwargs).arguments
        if name == "MultiheadAttention":
            arguments["need_weights"] = False  # the weights are left to torch
        yield stock.to(DEVICE), fused.to(DEVICE), arguments


def calling(module, argument_names):
    def call(**tensors):
        arguments = {name: tensors.pop(name) for name in argument_names}
        out = functional_call(module, tensors, (), arguments)
        return out[0] if isinstance(out, tuple) else out

    return call


@pytest.mark.parametrize(
    ("name", "samples", "reaching_kernels"),
    [
        ("LayerNorm", 7, 4),  # the others normalise over several axes
        ("RMSNorm", 6, 4),
        ("MultiheadAttention", 64, 16),  # the others have add_bias_kv or add_zero_attn
        ("TransformerEncoderLayer", 39, 39),
        pytest.param("TransformerEncoder", 39, 39, marks=pytest.mark.slow),
        pytest.param("TransformerDecoderLayer", 67, 67, marks=pytest.mark.slow),
        pytest.param("Transformer", 64, 64, marks=pytest.mark.slow),
    ],
)
def test_modules(name, samples, reaching_kernels, running):
    reached = []
    for stock, fused, arguments in module_samples(name):
        with running(name) as launches:
            inputs = dict(stock.named_parameters()) | arguments
            ff.testing.assert_accurate(calling(fused, arguments), calling(stock, arguments), inputs)
        reached.append(bool(launches))
    assert (len(reached), sum(reached)) == (samples, reaching_kernels * running.kernels)
