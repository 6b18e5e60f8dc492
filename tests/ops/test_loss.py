import functools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import fusedformer as ff
from fusedformer.ops.torch_path import loss as torch_path
from fusedformer.timing import peak_memory
from tests.helpers import (
    DEVICE,
    DTYPES,
    OpCalls,
    all_pairs,
    assert_matches_reference,
    describe,
    randn,
    subsets,
    train_only,
)

pytest_plugins = ["tests.emulator.fixtures"]
on_both = pytest.mark.usefixtures("either_backend")
OPS = ["cross_entropy", "linear_cross_entropy"]
REDUCTIONS = ["mean", "sum", "none"]


def labels(*shape, classes, ignore_index=None):
    target = torch.randint(classes, shape).to(DEVICE)
    if ignore_index is not None:
        target.view(-1)[1::3] = ignore_index
    return target


def class_weights(classes):
    return torch.rand(classes).to(DEVICE) * 3


def inputs_for(op, rows=6, classes=45, dtype=torch.float32, bias=True, ignore_index=-100):
    target = labels(rows, classes=classes, ignore_index=ignore_index)
    if op == "cross_entropy":
        return {"input": randn(rows, classes, dtype=dtype, scale=3), "target": target}
    layer = {"input": randn(rows, 16, dtype=dtype), "linear_weight": randn(classes, 16, dtype=dtype, scale=0.5)}
    return layer | ({"linear_bias": randn(classes, dtype=dtype)} if bias else {}) | {"target": target}


def gradients(loss, inputs, **options):
    return torch.autograd.grad(loss, [value for value in inputs.values() if value.requires_grad], **options)


@pytest.fixture
def small_chunks(monkeypatch):
    def chunks(rows, classes, on_cpu):
        return (slice(start, start + 4) for start in range(0, rows, 4))

    monkeypatch.setattr(torch_path, "chunks", chunks)


SETTINGS = all_pairs(
    op=OPS,
    dtype=[torch.float16, torch.bfloat16, torch.float32],
    reduction=REDUCTIONS,
    smoothing=[0.0, 0.1, 1.0],
    weighted=[False, True],
    ignore_index=[None, -100, 2],
    classes=[48, 301],
    bias=[False, True],
    logit_scale=[1.0, 0.25, 8.0],
    softcap=[None, 2.5],
    z_loss=[0.0, 0.05],
)


@pytest.mark.parametrize("setting", SETTINGS, ids=describe)
@pytest.mark.usefixtures("either_backend", "small_chunks")
def test_options_in_pairs(setting):
    op, classes, ignore_index = setting["op"], setting["classes"], setting["ignore_index"]
    assert_matches_reference(
        op,
        inputs_for(op, 14, classes, setting["dtype"], setting["bias"], ignore_index),
        weight=class_weights(classes) if setting["weighted"] else None,
        reduction=setting["reduction"],
        label_smoothing=setting["smoothing"],
        ignore_index=ignore_index or -100,
        **{name: setting[name] for name in ("logit_scale", "softcap", "z_loss")},
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("reduction", "skip_ignored"), [("mean", False), ("mean", True), ("none", None)])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.usefixtures("either_backend", "small_chunks")
def test_the_branches_that_only_a_gpu_takes(dtype, reduction, skip_ignored):
    options = {"reduction": reduction, "label_smoothing": 0.1}
    ff.testing.assert_accurate(
        functools.partial(ff.linear_cross_entropy, **options, skip_ignored=skip_ignored),
        functools.partial(ff.reference.linear_cross_entropy, **options),
        inputs_for("linear_cross_entropy", 10, dtype=dtype),
    )


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(7,), (5, 7), (2, 7, 3, 4)], ids=str)
def test_meaning_is_torchs(shape, reduction):
    """In fp64, against torch itself; this also vouches for the reference."""
    logits = randn(*shape, dtype=torch.float64)
    inputs = {"input": logits, "target": labels(*shape[:1][: len(shape) - 1], *shape[2:], classes=7, ignore_index=-1)}
    options = {"weight": class_weights(7).double(), "reduction": reduction, "label_smoothing": 0.2, "ignore_index": -1}
    expected = F.cross_entropy(**inputs, **options)
    for function in ff.cross_entropy, ff.reference.cross_entropy:
        actual = function(**inputs, **options)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            gradients(actual.square().sum(), inputs), gradients(expected.square().sum(), inputs, retain_graph=True)
        )


@on_both
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("classes", [1, 2, 7, 8, 9, 1023, 1025, 9001])
def test_any_number_of_classes(classes, dtype):
    """Odd rows start at every alignment, and the longest overflow the emulator's shared memory."""
    inputs = inputs_for("cross_entropy", 4 if classes > 2000 else 9, classes, dtype)
    inputs["target"][0], inputs["target"][2] = 0, classes - 1
    assert_matches_reference("cross_entropy", inputs, reduction="none", label_smoothing=0.1)


@on_both
@pytest.mark.parametrize(("op", "dtype"), [(OPS[0], torch.float32), (OPS[1], torch.bfloat16)])
def test_a_row_longer_than_any_shared_memory(op, dtype):
    classes = 131_075
    inputs = inputs_for(op, 2, classes, dtype, ignore_index=None)
    assert_matches_reference(op, inputs, weight=class_weights(classes), label_smoothing=0.1)


def test_many_rows_cross_real_chunks():
    rows = 700 if DEVICE == "cpu" else 40_000
    assert len(list(torch_path.chunks(rows, 8200, DEVICE == "cpu"))) == 3
    for op in OPS:
        assert_matches_reference(op, inputs_for(op, rows, 8200, ignore_index=None), label_smoothing=0.1)


LAYOUTS = {
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "offset": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
    "gaps": lambda x: torch.stack([x, x], -1)[..., 0],
    "wide rows": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "broadcast": lambda x: x[:1].expand(x.shape),
}


@on_both
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("op", OPS)
def test_any_layout(op, layout):
    inputs = inputs_for(op, classes=48, ignore_index=None) | {"weight": class_weights(48)}
    inputs = {name: LAYOUTS[layout](x.detach()).requires_grad_(x.requires_grad) for name, x in inputs.items()}
    assert_matches_reference(op, inputs, label_smoothing=0.1)


@on_both
@pytest.mark.parametrize("shape", [(), (2, 3)], ids=str)
def test_linear_takes_any_leading_axes_and_int32_labels(shape):
    inputs = {"input": randn(*shape, 8), "linear_weight": randn(11, 8), "target": labels(*shape, classes=11).int()}
    assert_matches_reference("linear_cross_entropy", inputs, reduction="none")


@on_both
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_each_subset_of_trainable_inputs(reduction):
    inputs = inputs_for("linear_cross_entropy")
    for trainable in [(), *subsets(["input", "linear_weight", "linear_bias"])]:
        assert_matches_reference("linear_cross_entropy", train_only(inputs, trainable), reduction=reduction)


@on_both
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", OPS)
def test_minus_infinity_hides_classes(op, dtype):
    inputs = inputs_for(op, classes=300, dtype=dtype)
    inputs["target"] = labels(6, classes=10) + 290
    inputs["input" if op == "cross_entropy" else "linear_bias"].detach()[..., :290] = -math.inf
    assert_matches_reference(op, inputs, reduction="none")
    smoothed = getattr(ff, op)(**inputs, label_smoothing=0.1)
    assert smoothed == math.inf
    assert all(grad.isfinite().all() for grad in gradients(smoothed, inputs))


@on_both
def test_extreme_logits():
    logits = randn(4, 300, trainable=False)
    logits[0] += 1e4
    logits[1] *= 1e3
    logits[2, 5] = 200
    logits[3] = torch.finfo(torch.float32).min
    target = torch.tensor([0, 1, 5, 7], device=DEVICE)
    for row in range(4):
        inputs = {"input": logits[row].clone().requires_grad_(), "target": target[row]}
        ff.testing.assert_accurate(
            functools.partial(ff.cross_entropy, label_smoothing=0.1),
            functools.partial(F.cross_entropy, label_smoothing=0.1),
            inputs,
        )


@on_both
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("op", OPS)
def test_garbage_counts_only_in_live_rows(op, poison):
    inputs = inputs_for(op)
    function = functools.partial(getattr(ff, op), **inputs, label_smoothing=0.1)
    clean = function(), *gradients(function(), inputs)
    inputs["input"].detach()[1] = poison
    torch.testing.assert_close((function(), *gradients(function(), inputs)), clean, rtol=0, atol=0)
    inputs["input"].detach()[0, 3] = poison
    assert not any(result.isfinite().all() for result in (function(), *gradients(function(), inputs)))


@on_both
@pytest.mark.parametrize("op", OPS)
def test_no_live_label_gives_torchs_value_and_zero_gradients(op):
    getattr(ff, op)(**inputs_for(op))  # the rest may launch nothing
    for rows in 0, 3:
        inputs = inputs_for(op, rows)
        inputs["target"].fill_(-100)
        for reduction in REDUCTIONS:
            for weight in None, class_weights(45):
                loss = getattr(ff, op)(**inputs, reduction=reduction, weight=weight)
                expected = F.cross_entropy(randn(rows, 45), inputs["target"], reduction=reduction)
                torch.testing.assert_close(loss, expected, equal_nan=True)
                assert all((grad == 0).all() for grad in gradients(loss.sum(), inputs))


@on_both
@pytest.mark.parametrize("weight", [None, 1e-3, 1e3])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_fp16_gradients_survive_under_a_loss_scale(reduction, weight):
    """Divided by 8,192 tokens before the scale arrives, these gradients would be zero."""
    classes, scale = 32_000, 2.0**16 / 8192 / (weight if weight and reduction == "none" else 1)
    inputs = inputs_for("linear_cross_entropy", 2, classes, bias=False, ignore_index=None)
    inputs["input"].detach().mul_(0.2)
    options = {"reduction": reduction, "weight": weight and torch.full((classes,), weight, device=DEVICE)}
    with torch.autocast(DEVICE, torch.float16):
        loss = ff.linear_cross_entropy(**inputs, **options)
    actual = gradients(loss.sum() * scale, inputs)
    expected = gradients(ff.reference.linear_cross_entropy(**inputs, **options).sum() * scale, inputs)
    for ours, exact in zip(actual, expected, strict=True):
        assert ((ours - exact).norm(dim=1) / exact.norm(dim=1)).quantile(0.99) < 0.01


@on_both
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("op", OPS)
def test_autocast_gives_an_fp32_loss(op, dtype):
    inputs = inputs_for(op)
    inputs["input"] = inputs["input"].detach().to(dtype).requires_grad_()

    def plain(input, target, linear_weight=None, linear_bias=None):
        logits = input if linear_weight is None else F.linear(input, linear_weight, linear_bias)
        return F.cross_entropy(logits, target, reduction="none")

    autocast = torch.autocast(DEVICE, dtype)
    ff.testing.assert_accurate(autocast(functools.partial(getattr(ff, op), reduction="none")), autocast(plain), inputs)


@on_both
def test_out_dtype_holds_a_sum_beyond_fp16():
    logits = torch.tensor([[0.0, 40_000.0]] * 2, device=DEVICE).half()
    target = torch.zeros(2, dtype=torch.int64, device=DEVICE)
    assert ff.cross_entropy(logits, target, reduction="sum", out_dtype=torch.float32) == 80_000
    assert ff.cross_entropy(logits, target) == 40_000


@on_both
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("op", OPS)
def test_nothing_is_overwritten_and_backward_repeats(op, reduction):
    inputs = inputs_for(op, ignore_index=None)
    before = {name: value.clone() for name, value in inputs.items()}
    loss = getattr(ff, op)(**inputs, reduction=reduction)
    loss /= 4
    first = [grad.clone() for grad in gradients(loss.sum(), inputs, retain_graph=True)]
    torch.testing.assert_close(list(gradients(loss.sum(), inputs)), first, rtol=0, atol=0)
    torch.testing.assert_close(inputs, before, rtol=0, atol=0)


EVERY_OPTION = {"label_smoothing": 0.1, "logit_scale": 0.5, "softcap": 3.0, "z_loss": 0.1}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.usefixtures("extension_calls")
def test_a_second_derivative_raises_on_the_kernels(op, reduction):
    inputs = inputs_for(op)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradients(getattr(ff, op)(**inputs, reduction=reduction).sum(), inputs, create_graph=True)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_gradient_penalty_is_right_on_the_torch_path(op, reduction):
    inputs = inputs_for(op, dtype=torch.float64)
    options = EVERY_OPTION | {"reduction": reduction, "weight": class_weights(45).double()}

    def penalty_gradients(function):
        tied = {"input": inputs["input"] * inputs["linear_weight"][:6]} if "linear_weight" in inputs else {}
        loss = function(**inputs | tied, **options).square().sum()
        return gradients(sum(grad.square().sum() for grad in gradients(loss, inputs, create_graph=True)), inputs)

    torch.testing.assert_close(penalty_gradients(getattr(ff, op)), penalty_gradients(getattr(ff.reference, op)))


@pytest.mark.parametrize("op", OPS)
def test_forward_mode_and_torch_func_are_right_on_the_torch_path(op):
    inputs = train_only(inputs_for(op, dtype=torch.float64), ())
    x, tangent = inputs["input"], torch.ones_like(inputs["input"]).tril()

    def derivatives(function):
        def loss_of(x):
            return function(**inputs | {"input": x}, **EVERY_OPTION)

        with forward_ad.dual_level():
            along_tangent = forward_ad.unpack_dual(loss_of(forward_ad.make_dual(x, tangent))).tangent
        return along_tangent, torch.func.grad(loss_of)(x)

    torch.testing.assert_close(derivatives(getattr(ff, op)), derivatives(getattr(ff.reference, op)))


def test_the_options_mean_what_their_papers_say():
    """Against the formulas as Gemma 2, Cohere and PaLM write them; this also vouches for the reference."""
    logits, target = randn(6, 45, dtype=torch.float64, scale=9), labels(6, classes=45)
    capped = torch.tanh(logits * 0.5 / 3) * 3
    expected = F.cross_entropy(capped, target, label_smoothing=0.1) + 0.1 * capped.logsumexp(1).square().mean()
    for function in ff.cross_entropy, ff.reference.cross_entropy:
        torch.testing.assert_close(function(logits, target, **EVERY_OPTION), expected)


@on_both
@pytest.mark.parametrize(("skip_ignored", "rows"), [(True, 4), (False, 6)])
def test_ignored_rows_can_be_left_out_of_the_matmuls(skip_ignored, rows):
    inputs = inputs_for("linear_cross_entropy")
    ours = functools.partial(ff.linear_cross_entropy, skip_ignored=skip_ignored)
    with mock.patch("fusedformer.ops.loss.chunked.linear", side_effect=F.linear) as linear:
        ff.testing.assert_accurate(ours, ff.reference.linear_cross_entropy, inputs)
    assert [len(call.args[0]) for call in linear.call_args_list] == [rows]


@on_both
@pytest.mark.parametrize(("reduction", "products"), [("mean", 3), ("sum", 3), ("none", 4)])
def test_count_of_matrix_products(reduction, products):
    inputs = inputs_for("linear_cross_entropy", classes=48, bias=False, dtype=torch.bfloat16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gradients(ff.linear_cross_entropy(**inputs, reduction=reduction).sum(), inputs)
    assert sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events()) == products


def test_a_quarter_of_the_memory():
    inputs = inputs_for("linear_cross_entropy", 2048 if DEVICE == "cpu" else 32_768, 8192, bias=False)
    logits_bytes = len(inputs["target"]) * 8192 * 4
    peak = peak_memory(lambda: gradients(ff.linear_cross_entropy(**inputs), inputs), torch.device(DEVICE))
    assert peak < 3 * logits_bytes / 4  # the plain pair holds the logits three times over


@on_both
@pytest.mark.parametrize(("op", "reduction"), [(OPS[0], "mean"), (OPS[1], "sum"), (OPS[1], "none")])
def test_compiles_once_for_all_lengths(op, reduction):
    torch.compiler.reset()
    function = functools.partial(getattr(ff, op), reduction=reduction, **EVERY_OPTION)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    reference = functools.partial(getattr(ff.reference, op), **function.keywords)
    for rows in 6, 37:
        with torch._dynamo.config.patch(error_on_recompile=rows != 6):
            ff.testing.assert_accurate(compiled, reference, inputs_for(op, rows, dtype=torch.bfloat16))


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_inductor_under_autocast(reduction):
    function = torch.autocast(DEVICE, torch.bfloat16)(functools.partial(ff.linear_cross_entropy, reduction=reduction))
    inputs = inputs_for("linear_cross_entropy")
    eager, compiled = function(**inputs), torch.compile(function, fullgraph=True, dynamic=True)(**inputs)
    torch.testing.assert_close((compiled, gradients(compiled.sum(), inputs)), (eager, gradients(eager.sum(), inputs)))


@on_both
@pytest.mark.parametrize("op", OPS)
def test_fakes_match(op):
    inputs = inputs_for(op)
    with OpCalls() as calls:
        gradients(getattr(ff, op)(**inputs, reduction="none").sum(), inputs)
    assert len(calls.ours()) == 2
    for called, arguments in calls.ours():
        torch.library.opcheck(called, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("op", OPS)
def test_the_interpreter_leaves_it_to_torch(op):
    inputs = {name: value.detach().cpu() for name, value in inputs_for(op).items()}
    with ff.backend("kernels"), ff.testing.interpret():
        assert_matches_reference(op, inputs)
    with ff.backend("kernels"), pytest.raises(RuntimeError, match="the kernels backend is forced"):
        getattr(ff, op)(**inputs)


@pytest.mark.parametrize("label", [-1, 45, 2**32])
@pytest.mark.parametrize("op", OPS)
def test_a_label_out_of_range_raises_on_the_cpu(op, label):
    inputs = {name: value.cpu() for name, value in inputs_for(op).items()}
    inputs["target"][0] = label
    with pytest.raises(ValueError, match=rf"^{op}: target holds a label that is neither in \[0, 45\)"):
        getattr(ff, op)(**inputs)


BAD_INPUT = [
    ("cross_entropy", {"input": torch.ones(())}, r"input has shape \[\]"),
    ("cross_entropy", {"input": torch.ones(6, 0)}, "classes > 0"),
    ("cross_entropy", {"target": torch.ones(6, 45)}, "target has dtype torch.float32"),
    ("cross_entropy", {"target": torch.ones(5).long()}, r"target has shape \[5\], expected \[6\]"),
    ("cross_entropy", {"target": torch.ones(6, device="meta").long()}, "target is on meta"),
    ("cross_entropy", {"weight": torch.ones(44)}, r"weight has shape \[44\], expected \[45\]"),
    ("cross_entropy", {"weight": torch.ones(45, requires_grad=True)}, "gets no gradient"),
    ("cross_entropy", {"reduction": "avg"}, "reduction must be one of"),
    ("cross_entropy", {"label_smoothing": 1.5}, "label_smoothing must be between"),
    ("cross_entropy", {"softcap": 0.0}, "softcap must be positive"),
    ("cross_entropy", {"logit_scale": math.nan}, "logit_scale must be positive"),
    ("cross_entropy", {"logit_scale": torch.ones(())}, "logit_scale must be a number"),
    ("cross_entropy", {"z_loss": -1e-4}, "z_loss must be finite and not negative"),
    ("cross_entropy", {"ignore_index": None}, "ignore_index must be an int"),
    ("cross_entropy", {"out_dtype": torch.int32}, "out_dtype must be one of"),
    ("linear_cross_entropy", {"linear_weight": torch.ones(16, 45)}, r"expected \[classes, 16\]"),
    ("linear_cross_entropy", {"linear_weight": torch.ones(0, 16)}, "linear_weight has no rows"),
    ("linear_cross_entropy", {"linear_weight": torch.ones(45, 16).half()}, "linear_weight has dtype torch.float16"),
    ("linear_cross_entropy", {"linear_bias": torch.ones(16)}, r"linear_bias has shape \[16\]"),
]


@pytest.mark.parametrize(("op", "change", "message"), BAD_INPUT, ids=[case[2] for case in BAD_INPUT])
def test_bad_input(op, change, message):
    inputs = {name: value.cpu() for name, value in inputs_for(op).items()}
    with pytest.raises((TypeError, ValueError), match=f"^{op}: .*{message}"):
        getattr(ff, op)(**inputs | change)


@pytest.mark.gpu
@on_both
def test_a_cuda_graph_follows_new_labels():
    inputs = inputs_for("linear_cross_entropy", dtype=torch.bfloat16)

    def step():
        loss = ff.linear_cross_entropy(**inputs, label_smoothing=0.1)
        return loss.detach(), *gradients(loss, inputs)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    inputs["target"].copy_(labels(6, classes=45))
    graph.replay()
    torch.testing.assert_close(replayed, step())


@pytest.mark.gpu
@pytest.mark.usefixtures("extension_calls")
def test_only_a_large_eager_call_on_a_gpu_waits_to_count_the_labels(monkeypatch):
    def matmul_rows():
        with mock.patch("fusedformer.ops.loss.chunked.linear", side_effect=F.linear) as linear:
            ff.linear_cross_entropy(**inputs)
        return len(linear.call_args.args[0])

    inputs = inputs_for("linear_cross_entropy")
    assert matmul_rows() == 6
    monkeypatch.setattr("fusedformer.ops.loss.public._LEAST_WORK_WORTH_A_SYNC", 6 * 16 * 45)
    assert matmul_rows() == 4
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert matmul_rows() == 6
