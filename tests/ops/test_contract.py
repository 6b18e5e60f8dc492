"""What every op with a Triton kernel promises, whatever it computes."""

import dataclasses
import functools
from collections.abc import Callable

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fusedformer as ff
from tests.helpers import DEVICE, OpCalls, randn, saved_for_backward
from tests.ops import blocks
from tests.ops.dropout_masks import seeded
from tests.ops.inputs import (
    attention_inputs,
    decode_inputs,
    embed_inputs,
    ffn_inputs,
    norm_inputs,
    random_mask,
    rope_inputs,
    varlen_inputs,
    with_rms_norms,
)


@dataclasses.dataclass
class Example:
    function: Callable
    make_inputs: Callable  # of a dtype
    options: dict
    dropouts: tuple = ("dropout_p",)

    def __call__(self, **inputs):
        result = self.function(**inputs, **self.options)
        return result if isinstance(result, tuple) else (result,)

    def with_dropout(self):
        return dataclasses.replace(self, options=self.options | dict.fromkeys(self.dropouts, 0.25))


def masked_inputs(length, dtype):
    masks = {"key_mask": random_mask(1, length), "mask": random_mask(length, length)}
    return attention_inputs(length, length, dtype, heads=(2, 1)) | masks | {"bias": randn(length, length, dtype=dtype)}


def sdpa_inputs(dtype):
    return {name: randn(2, 2, 1, 9, 16, dtype=dtype) for name in ("query", "key", "value")}


BLOCKS = {
    "attention block": Example(
        blocks.attention_block,
        blocks.attention_inputs,
        {"num_heads": 2, "causal": True},
        ("dropout_p", "attention_dropout_p"),
    ),
    "feed-forward block": Example(
        blocks.feed_forward_block,
        functools.partial(blocks.feed_forward_inputs, norm="pre_norm"),
        {"activation": "gelu"},
    ),
}
TRAINABLE = BLOCKS | {
    "layer norm": Example(ff.add_layer_norm, lambda dtype: norm_inputs(dtype=dtype), {"return_sum": True}),
    "rms norm": Example(ff.add_rms_norm, lambda dtype: norm_inputs(dtype=dtype, centred=False), {}),
    "relu ffn": Example(ff.feed_forward, lambda dtype: ffn_inputs(dtype=dtype), {}),
    "gated ffn": Example(ff.feed_forward, lambda dtype: ffn_inputs(dtype=dtype, gated=True), {"activation": "gelu"}),
    "short attention": Example(ff.attention, functools.partial(masked_inputs, 9), {"return_lse": True}),
    "long attention": Example(ff.attention, lambda dtype: attention_inputs(66, 66, dtype), {"causal": True}),
    "varlen": Example(ff.varlen_attention, lambda dtype: varlen_inputs([9, 0, 35], None, dtype), {"causal": True}),
    "sdpa": Example(ff.scaled_dot_product_attention, sdpa_inputs, {"is_causal": True}),
    "rope": Example(with_rms_norms(ff.rope), lambda dtype: rope_inputs(dtype=dtype, norms="qk"), {}, dropouts=()),
    "embed": Example(ff.embed, lambda dtype: embed_inputs(dtype=dtype), {"scale": 2.0}),
}
EXAMPLES = TRAINABLE | {
    "decode": Example(ff.decode_attention, lambda dtype: decode_inputs([9, 4], 12, dtype=dtype, beams=True), {})
}
every_op = pytest.mark.parametrize("op", EXAMPLES.values(), ids=EXAMPLES)
every_trainable_op = pytest.mark.parametrize("op", TRAINABLE.values(), ids=TRAINABLE)


def map_tensors(function, inputs):
    """Fresh leaves. A tensor given twice stays one tensor."""

    @functools.cache
    def leaf(tensor):
        return function(tensor.detach()).requires_grad_(tensor.requires_grad)

    return {name: leaf(value) if torch.is_tensor(value) else value for name, value in inputs.items()}


def trainable(inputs):
    return [value for value in inputs.values() if getattr(value, "requires_grad", False)]


def noise_like(output):
    return torch.randn(output.shape, generator=torch.Generator().manual_seed(2)).to(output)


def results(function, inputs, upstream=noise_like):
    """The outputs, then the gradients."""
    inputs = map_tensors(lambda tensor: tensor, inputs)
    outputs = seeded(function)(**inputs)
    if not trainable(inputs):
        return list(outputs)
    torch.autograd.backward(outputs, [upstream(output) for output in outputs])
    return [*(output.detach() for output in outputs), *(leaf.grad for leaf in trainable(inputs))]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_alike(actual, expected):
    """Within the rounding of fp16: another layout may change the order of a sum."""
    torch.testing.assert_close(actual, expected, rtol=4e-3, atol=4e-3)


# Layout


def reversed_axes(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def inside_garbage(tensor, step):
    """A view at an odd address, with gaps along every axis."""
    garbage = torch.nan if tensor.is_floating_point() else 1
    frame = tensor.new_full([step * size + 3 for size in tensor.shape], garbage)
    return frame[tuple(slice(1, 1 + step * size, step) for size in tensor.shape)].copy_(tensor)


LAYOUTS = {
    "transposed": reversed_axes,
    "misaligned": functools.partial(inside_garbage, step=1),
    "gapped": functools.partial(inside_garbage, step=2),
}


@every_op
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_strides_in_inputs_and_incoming_gradients(backend, op, layout):
    is_chain = backend == "torch" and op in BLOCKS.values()  # of ops, each of which would round in fp16
    inputs = op.make_inputs(torch.float32 if is_chain else torch.float16)
    actual = results(op, map_tensors(layout, inputs), lambda output: layout(noise_like(output)))
    assert_alike(actual, results(op, inputs))


@every_trainable_op
def test_an_incoming_gradient_of_stride_zero(backend, op):
    inputs = op.make_inputs(torch.float16)
    actual = results(op, inputs, lambda output: output.new_ones(()).expand_as(output))
    assert_alike(actual, results(op, inputs, torch.ones_like))


@pytest.mark.parametrize("axis", [-1, -2, -3, -4])
@pytest.mark.parametrize(
    "op",
    [
        Example(ff.add_layer_norm, lambda dtype: norm_inputs(5, 5, dtype), {}),
        Example(ff.feed_forward, lambda dtype: ffn_inputs(5, 5, 5, dtype, gated=True), {}),
        Example(
            ff.attention,
            lambda dtype: attention_inputs(5, 5, dtype, 4, (4, 4), (5, 5)) | {"bias": randn(4, 4, 5, 5, dtype=dtype)},
            {},
        ),
        Example(ff.varlen_attention, lambda dtype: varlen_inputs([4, 1], None, dtype, (4, 4), (5, 5)), {}),
        Example(ff.rope, lambda dtype: rope_inputs(3, dtype, 6, 3, heads=(3, 2)), {}),
        Example(ff.embed, lambda dtype: embed_inputs(dtype=dtype, width=3), {}),
        Example(ff.decode_attention, lambda dtype: decode_inputs([5] * 4, 5, 4, dtype, (4, 4), (5, 5)), {}),
    ],
    ids=lambda op: op.function.__name__,
)
def test_offsets_past_2_to_the_31(launches, op, axis):
    """Each stride fits 32 bits, but its product with the last index does not. The gaps are never touched."""
    storage = torch.empty(2**31 + 2**16, dtype=torch.float16, device=DEVICE)
    starts = iter(range(0, 2**15, 2**11))

    def spread(tensor):
        if tensor.dim() < 2 or tensor.dtype != torch.float16:
            return tensor
        strides = list(tensor.stride())
        strides[axis % tensor.dim()] = (2**28 // (tensor.shape[axis % tensor.dim()] - 1) + 1) * 8
        return storage.as_strided(tensor.shape, strides, next(starts)).copy_(tensor).detach()

    inputs = map_tensors(spread, op.make_inputs(torch.float16))
    assert_alike(results(op, inputs), results(op, map_tensors(torch.Tensor.contiguous, inputs)))


# Autograd


@every_trainable_op
def test_nothing_is_overwritten_and_backward_can_run_twice(backend, op):
    inputs = op.make_inputs(torch.float16)
    with saved_for_backward() as saved:
        outputs = op.with_dropout()(**inputs)
    upstream = [noise_like(output) for output in outputs]
    watched = [*filter(torch.is_tensor, inputs.values()), *saved.values(), *outputs, *upstream]
    before = [tensor.clone() for tensor in watched]
    first, second = (torch.autograd.grad(outputs, trainable(inputs), upstream, retain_graph=True) for _ in range(2))
    assert_identical(first, second)
    assert_identical(watched, before)


@pytest.mark.parametrize("name", ["rms norm", "relu ffn", "gated ffn", "rope", "embed", "feed-forward block"])
def test_a_result_may_be_changed_in_place(backend, name):
    op = EXAMPLES[name]
    inputs = op.make_inputs(torch.float32)
    actual = results(lambda **inputs: (op(**inputs)[0].mul_(2),), inputs)
    assert_identical(actual, results(lambda **inputs: (op(**inputs)[0] * 2,), inputs))


@every_trainable_op
def test_a_second_derivative_raises(launches, op):
    inputs = op.make_inputs(torch.float16)
    loss = op(**inputs)[0].sum()  # whose gradient needs no gradient, so torch's own guard would stay silent
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, trainable(inputs), create_graph=True)[0].sum().backward()


@every_op
def test_a_forward_mode_derivative_raises(launches, op):
    inputs = map_tensors(torch.clone, op.make_inputs(torch.float16))
    name, first = next(iter(inputs.items()))
    with torch.no_grad():
        op(**inputs)
        with forward_ad.dual_level(), pytest.raises((NotImplementedError, RuntimeError), match=r"jvp|gradient"):
            op(**inputs | {name: forward_ad.make_dual(first, torch.ones_like(first))})


@every_trainable_op
def test_no_grad_gives_the_same_and_saves_nothing(launches, op):
    inputs, op = op.make_inputs(torch.float16), seeded(op.with_dropout())
    with torch.no_grad(), saved_for_backward() as saved:
        outputs = op(**inputs)
    assert not saved
    assert_identical(outputs, op(**inputs))


@every_op
def test_fp64_takes_the_torch_path_and_passes_gradcheck(op):
    inputs = op.make_inputs(torch.float64)
    names = [name for name, value in inputs.items() if getattr(value, "requires_grad", False)]

    def function(*leaves):
        return op(**inputs | dict(zip(names, leaves, strict=True)))[0]

    assert function(*trainable(inputs)).dtype == torch.float64
    assert not names or torch.autograd.gradcheck(function, trainable(inputs), fast_mode=True)


@every_trainable_op
@pytest.mark.parametrize("style", ["reentrant", "non-reentrant", "selective"])
def test_checkpointing_draws_the_same_masks(backend, op, style):
    op, options = op.with_dropout(), {"use_reentrant": style == "reentrant"}
    if style == "selective":

        def keep_our_kernels(context, called, *args, **kwargs):
            ours = called.namespace == "fusedformer"
            return CheckpointPolicy.MUST_SAVE if ours else CheckpointPolicy.PREFER_RECOMPUTE

        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, keep_our_kernels)

    def checkpointed(**inputs):
        return checkpoint(lambda *values: op(**dict(zip(inputs, values, strict=True))), *inputs.values(), **options)

    inputs = op.make_inputs(torch.float16)
    assert_identical(results(checkpointed, inputs), results(op, inputs))


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in BLOCKS])  # those have tests of their own
def test_autocast_narrows_products_but_not_norms(backend, name):
    op = EXAMPLES[name]
    inputs = op.make_inputs(torch.float32)
    is_norm = "weight" in inputs or "cos" in inputs  # or an embedding, or RoPE

    def by_hand(**inputs):
        kept = inputs if is_norm else ("bias",)
        cast = {name: x.bfloat16() for name, x in inputs.items() if name not in kept and is_float(x)}
        return op(**inputs | cast)

    def is_float(value):
        return torch.is_tensor(value) and value.is_floating_point()

    actual = results(torch.autocast(DEVICE, torch.bfloat16)(op), inputs)
    assert actual[0].dtype == (torch.float32 if is_norm else torch.bfloat16)
    assert_identical(actual, results(by_hand, inputs))


@every_trainable_op
def test_backward_inside_an_autocast_block_keeps_the_forward_dtype(launches, op):
    inputs = op.make_inputs(torch.float16)

    def without_autocast(**inputs):
        with torch.autocast(DEVICE, enabled=False):
            return op(**inputs)

    with torch.autocast(DEVICE, torch.bfloat16):
        actual = results(without_autocast, inputs)
    assert_identical(actual, results(op, inputs))


# The compiler


@every_op
def test_opcheck(launches, op):
    with OpCalls() as calls:
        results(op if op is EXAMPLES["decode"] else op.with_dropout(), op.make_inputs(torch.float16))
    assert calls.ours()
    for called, arguments in calls.ours():
        torch.library.opcheck(called, arguments)


@pytest.fixture
def compiler():
    torch.compiler.reset()
    return functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


@every_op
def test_compiles_as_one_graph(backend, compiler, op):
    inputs = op.make_inputs(torch.float16)
    assert_alike(results(compiler(op.__call__), inputs), results(op, inputs))


@every_trainable_op
@pytest.mark.slow
def test_compiled_dropout_draws_the_same_masks(launches, compiler, op):
    is_block = op in BLOCKS.values()  # compiled, it is composed of the single ops, and so sums in another order
    inputs, op = op.make_inputs(torch.float32 if is_block else torch.float16), op.with_dropout()
    assert_same = torch.testing.assert_close if is_block else assert_identical
    assert_same(results(compiler(op.__call__), inputs), results(op, inputs))


region = getattr(torch.autograd.graph, "region_activation_memory_budget", None)
has_regions = pytest.mark.skipif(region is None, reason="this torch has one budget for the whole program")


@pytest.mark.parametrize("budget", [0.0, 0.5, pytest.param("of a region", marks=has_regions)])
def test_a_memory_budget_does_not_draw_other_masks(launches, compiler, budget):
    def two_layers(x, weight):
        for _ in range(2):
            x = ff.add_layer_norm((x @ weight).tanh() @ weight, x, None, None, dropout_p=0.25)
        return (x,)

    def in_region(**inputs):
        with region(0.0):
            return two_layers(**inputs)

    inputs = {"x": randn(8, 32), "weight": randn(32, 32, scale=0.2)}
    function, budget = (in_region, 1.0) if budget == "of a region" else (two_layers, budget)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        actual = results(compiler(function, backend="aot_eager_decomp_partition"), inputs)
    torch.testing.assert_close(actual, results(two_layers, inputs))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ff.add_rms_norm(x, x, None),
        lambda x: ff.feed_forward(x, x, None, x, None, w_gate=x),
        lambda x: ff.attention(*[x[None, None]] * 3),
    ],
    ids=["norm", "ffn", "attention"],
)
def test_compiles_with_one_tensor_in_several_places(launches, compiler, function):
    def call(x):
        return (function(x),)

    inputs = {"x": randn(16, 16)}
    torch.testing.assert_close(results(compiler(call), inputs), results(call, inputs))


@pytest.mark.parametrize(
    ("op", "sized"),
    [
        (ff.add_layer_norm, lambda length: norm_inputs(length)),
        (ff.feed_forward, lambda length: ffn_inputs(length)),
        (ff.attention, lambda length: attention_inputs(length, length + 1)),
        (ff.varlen_attention, lambda length: varlen_inputs([length, 3, 4])),
        (ff.rope, lambda length: rope_inputs(length)),
        (ff.embed, lambda length: {"ids": torch.arange(length, device=DEVICE) % 13, "weight": randn(13, 48)}),
    ],
    ids=["norm", "ffn", "attention", "varlen", "rope", "embed"],
)
@pytest.mark.slow
def test_one_dynamic_graph_serves_every_length(launches, compiler, op, sized):
    op = Example(op, sized, {})
    compiled = compiler(op.__call__, dynamic=True)
    for length, stance in (7, "default"), (70, "fail_on_recompile"):
        inputs = sized(length)
        with torch.compiler.set_stance(stance):
            assert_identical(results(compiled, inputs), results(op, inputs))


@pytest.mark.slow
def test_inductor(launches, compiler):
    ops = [
        EXAMPLES[name] for name in ("layer norm", "gated ffn", "short attention", "varlen", "rope", "embed", "decode")
    ]
    groups = [op.make_inputs(torch.float16) for op in ops]
    inputs = {f"{index} {name}": value for index, group in enumerate(groups) for name, value in group.items()}

    def everything(**inputs):
        calls = [op(**{name: inputs[f"{index} {name}"] for name in groups[index]}) for index, op in enumerate(ops)]
        return [*(output for outputs in calls[1:-1] for output in outputs), calls[0][0] + calls[-1][0].sum()]

    assert_alike(results(compiler(everything, backend="inductor"), inputs), results(everything, inputs))
