"""What a later call of a swapped layer passes through, and what it need not do again."""

import contextlib
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import fusedformer as ff
from fusedformer.adapters.observing import recorder
from fusedformer.kernels.launching.bound import BoundLaunch
from tests.adapters.models import batch, build, fused_functions_behind, swapped_copy

PACKAGE = Path(ff.__file__).parent


def frames_at_attention_s_launch(**options):
    """Our frames from the layer's `forward` on, as (function, file)."""
    model = swapped_copy(build("bert").to("cuda", torch.bfloat16).train(), **options)
    inputs = {name: value.cuda() for name, value in batch(model, "right").items()}
    layer = model.bert.encoder.layer[0]
    frames = []

    def note_frames(launch, *_):
        stack = [sys._getframe(1)]
        while stack[-1].f_back is not None:
            stack.append(stack[-1].f_back)
        in_layer = [frame.f_code.co_name == "forward" and frame.f_locals.get("self") is layer for frame in stack]
        if "attention" in launch._compiled._kernel.__name__:
            outermost = max(index for index, is_layer in enumerate(in_layer) if is_layer)
            frames.extend([*(frame.f_code for frame in stack[outermost::-1]), real_run.__code__])

    real_run = BoundLaunch.run
    for _ in range(2):
        model(**inputs)
    with mock.patch.object(BoundLaunch, "run", note_frames):
        model(**inputs)
    ours = [code for code in frames if Path(code.co_filename).is_relative_to(PACKAGE)]
    return [
        (code.co_qualname.rpartition(">.")[2], Path(code.co_filename).relative_to(PACKAGE).as_posix()) for code in ours
    ]


@pytest.mark.mock_gpu
def test_the_design_page_lists_the_frames_down_to_attention_s_launch():
    page = (PACKAGE.parent / "docs/design.md").read_text(encoding="utf-8")
    listed = re.findall(r"^\| \d+ \| `(.+?)` \| `(.+?)` \|", page, re.MULTILINE)
    assert frames_at_attention_s_launch() == listed
    assert 0 < len(listed) <= 12


@pytest.mark.mock_gpu
def test_an_unpadded_layer_reaches_attention_s_launch_through_at_most_12_frames():
    assert 0 < len(frames_at_attention_s_launch(unpad=True)) <= 12


@contextlib.contextmanager
def switched(model):
    model.set_adapter("other")
    yield
    model.set_adapter("default")


@contextlib.contextmanager
def merged(model):
    model.merge_adapter()
    yield
    model.unmerge_adapter()


@pytest.mark.parametrize(("family", "unpad"), [("bert", False), pytest.param("llama", True, marks=pytest.mark.slow)])
def test_adapters_change_at_once_and_a_state_that_returns_is_not_observed_again(family, unpad, launches):
    peft = pytest.importorskip("peft")
    stock = peft.get_peft_model(
        build(family, use_cache=False), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    stock.add_adapter("other", peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    model = swapped_copy(stock.eval(), unpad=unpad)
    inputs = batch(stock, "right")
    real = inputs["attention_mask"].bool()

    def go_through_the_states():
        """As DPO does at each step, with the adapters off for its reference."""
        for state in contextlib.nullcontext, peft.PeftModel.disable_adapter, switched, merged:
            with state(model), state(stock), torch.set_grad_enabled(state is contextlib.nullcontext):
                logits = model(**inputs).logits
                torch.testing.assert_close(logits[real], stock(**inputs).logits[real], atol=1e-4, rtol=1e-4)
            if logits.requires_grad:
                assert 2 in fused_functions_behind(logits)

    with mock.patch.object(recorder, "twins_of", wraps=recorder.twins_of) as observations:
        go_through_the_states()
        assert observations.called
        if unpad:  # from a state's second call on, its layers get stand-ins for their masks: another kind of call
            go_through_the_states()
        observations.reset_mock()
        go_through_the_states()
    assert not observations.called
