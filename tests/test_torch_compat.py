"""On a torch that has dropped a private name, its stand-in answers, one line is logged, and the run goes on."""

import ast
import contextlib
import copy
import importlib.util
import inspect
import math
import pkgutil
import re
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import fusedformer as ff
from fusedformer import _torch_compat
from fusedformer.log import log_once
from tests.ops import blocks
from tests.ops.test_contract import EXAMPLES, results
from tests.transformer import models

SOURCE = ast.parse(inspect.getsource(_torch_compat))
STRINGS = {node.value for node in ast.walk(SOURCE) if isinstance(node, ast.Constant) and isinstance(node.value, str)}
NAMES = sorted({text for text in STRINGS if re.fullmatch(r"torch(\.\w+)+", text)} - {*_torch_compat._COMPILER_MODULES})
DECLARED = [
    node.name
    for node in SOURCE.body
    if isinstance(node, ast.FunctionDef) and any(ast.unparse(each).startswith("_uses") for each in node.decorator_list)
]


def loaded_without(*names):
    """A new copy of the module, on a torch from which `names` are gone.

    Torch's own code needs them, so they go from a likeness of their owner, which is what the module's look-up finds.
    """

    def resolve(owner_name, stock=pkgutil.resolve_name):
        owner = stock(owner_name)
        gone = {name.rpartition(".")[2] for name in names if name.rpartition(".")[0] == owner_name}
        if not gone:
            return owner
        declared = {name.rpartition(".")[2] for name in NAMES if name.rpartition(".")[0] == owner_name}
        return mock.NonCallableMock(spec=sorted(declared - gone))

    spec = importlib.util.spec_from_file_location("another_torch_compat", _torch_compat.__file__)
    module = importlib.util.module_from_spec(spec)
    with mock.patch.object(pkgutil, "resolve_name", resolve):
        spec.loader.exec_module(module)
        for name in names:
            module._exists(name)
    log_once.cache_clear()
    return module


@contextlib.contextmanager
def package_without(*names):
    """Every module of the package calls that copy's functions."""
    other = loaded_without(*names)
    replacements = {getattr(_torch_compat, name): getattr(other, name) for name in DECLARED}
    ours = [module for name, module in sys.modules.items() if name.startswith("fusedformer")]
    with contextlib.ExitStack() as stack:
        sys.modules[other.__name__] = other  # `patch.dict` would also drop whatever is first imported inside
        stack.callback(sys.modules.pop, other.__name__)
        for module in ours:
            for name, value in list(vars(module).items()):
                if inspect.isfunction(value) and value in replacements:
                    stack.enter_context(mock.patch.object(module, name, replacements[value]))
        yield


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="a CPU build lacks the names for CUDA")
def test_this_torch_has_every_name():
    assert [name for name in NAMES if not _torch_compat._exists(name)] == []


def test_every_private_attribute_in_the_module_is_declared():
    used = {node.attr for node in ast.walk(SOURCE) if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr)}
    declared = {part for name in NAMES for part in name.split(".")}
    assert used - declared == {"_dynamo_marked_constant"}  # which is set, and never read


def train_and_generate(model):
    model = copy.deepcopy(model)
    optimizer = ff.optim.AdamW(model.parameters(), eps=1e-3, max_grad_norm=0.1)
    source, target = (models.padded(models.sentences(lengths)) for lengths in ([3, 5], [4, 2]))
    loss = model(source, target, target)
    loss.backward()
    optimizer.step()
    return loss.detach(), list(model.parameters()), model.eval().generate(source, max_new_tokens=3, num_beams=2)


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param([NAMES], id="all at once"),
        pytest.param([[name] for name in NAMES], id="each", marks=pytest.mark.slow),
    ],
)
def test_the_model_trains_and_generates_without_them(cases, caplog):
    model = models.build()
    torch.manual_seed(1)
    expected = train_and_generate(model)
    lines = 0
    for gone in cases:
        caplog.clear()
        with package_without(*gone):
            torch.manual_seed(1)
            torch.testing.assert_close(train_and_generate(model), expected)
        named = [re.search(r"has no (\S+),", message)[1] for message in caplog.messages]
        assert set(named) <= set(gone)
        assert len(named) == len(set(caplog.messages))  # one line for each feature that is lost
        lines += len(named)
    assert lines > 5


def test_a_swapped_model_runs_without_any_of_them():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    stock = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = copy.deepcopy(stock)
    x, mask = torch.randn(2, 5, 16), torch.ones(5, 5, dtype=torch.bool).triu(1)
    ff.swap(copy.deepcopy(stock))  # which imports the adapters
    with package_without(*NAMES):
        ff.swap(model)
        torch.testing.assert_close(model(x, mask), stock(x, mask))


@pytest.mark.gpu
def test_launches_replay_without_the_names_for_cuda():
    op = EXAMPLES["feed-forward block"]
    inputs = blocks.feed_forward_inputs(torch.float16)
    expected = results(op, inputs)
    with package_without(*(name for name in NAMES if "cuda" in name or "fp32" in name)):
        torch.testing.assert_close(results(op, inputs), expected, rtol=0, atol=0)


def test_the_compiler_traces_a_stand_in(caplog):
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    mask = torch.rand(5, 5) > torch.linspace(0, 1, 5)[:, None]
    expected = ff.attention(q, k, v, mask=mask)
    with package_without(*NAMES):
        actual = torch.compile(ff.attention, backend="eager", fullgraph=True)(q, k, v, mask=mask)
    torch.testing.assert_close(actual, expected)
    assert "which costs" in caplog.text


def test_the_stand_ins_give_the_same_answers():
    other = loaded_without(*NAMES)
    scores = torch.tensor([[1.0, -math.inf, 2.0], [-math.inf] * 3])
    torch.testing.assert_close(other.softmax_or_zeros(scores), _torch_compat.softmax_or_zeros(scores))

    other.assert_on_device(torch.tensor(True), "")
    with pytest.raises((IndexError, RuntimeError)):
        other.assert_on_device(torch.tensor(False), "")

    tensors = [torch.zeros(2), torch.zeros(3)]
    other.copy_each(tensors, [torch.ones(2), torch.ones(3)])
    other.lerp_each(tensors, [torch.zeros(2), torch.zeros(3)], 0.25)
    other.divide_each(tensors, torch.tensor(3.0))
    assert torch.cat(tensors).tolist() == [0.25] * 5

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    old = model[1].weight = model[0].weight
    new = nn.Parameter(old.detach())
    with other.parameters_replaced(model, {"0.weight": new}):
        assert model[0].weight is model[1].weight is new
    assert model[0].weight is model[1].weight is old


def test_a_swap_gives_the_process_no_fake_cuda_device():
    """On torch 2.11 it would dangle once the observation's thread has ended."""
    with mock.patch.object(torch._C, "_ensureCUDADeviceGuardSet", create=True) as fake_a_device:
        report = ff.swap(nn.TransformerEncoderLayer(32, 2, 48))
    assert "feed-forward" in str(report)
    assert not fake_a_device.called
