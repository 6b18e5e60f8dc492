"""A step leaves no tensor in a reference cycle: long runs often turn off the garbage collector."""

import gc

import peft
import pytest
import torch

import fusedformer as ff
from tests.adapters.models import swapped_copy
from tests.adapters.padded import examples, two_layers

slow = pytest.mark.slow
WARM_UP_STEPS = 5  # which observe, compare and capture


def shapes_left_to_the_collector(step):
    for _ in range(WARM_UP_STEPS):
        step()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        step()
        gc.collect()
        held = gc.garbage + gc.get_referents(*gc.garbage)
        return [tuple(each.shape) for each in held if issubclass(type(each), torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def step_of(model, **options):
    swapped = swapped_copy(model, fuse_loss=True, **options)
    inputs = {name: value.to(model.device) for name, value in examples(model).items()}
    return lambda: swapped(**inputs).loss.backward()


def test_a_cycle_is_found():
    def step():
        cycle = [torch.ones(3)]
        cycle.append(cycle)

    assert (3,) in shapes_left_to_the_collector(step)


@pytest.mark.parametrize("training", [True, False], ids=["training", "with a KV cache"])
@pytest.mark.parametrize("family", ["gemma2", *(pytest.param(name, marks=slow) for name in ("bert", "t5", "bloom"))])
def test_an_unpadded_step(family, training):
    assert not shapes_left_to_the_collector(step_of(two_layers(family).train(training), unpad=True, check=True))


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"unpad": True}, {"unpad": True, "cuda_graph": True}], ids=str)
@pytest.mark.parametrize("family", ["modernbert", "llama"])
def test_a_step_with_lora_through_the_kernels(family, options):
    model = peft.get_peft_model(two_layers(family).cuda(), peft.LoraConfig(target_modules="all-linear"))
    with ff.backend("kernels"):
        assert not shapes_left_to_the_collector(step_of(model.train(), **options))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[slow, pytest.mark.gpu])])
def test_training_and_generating_with_our_model(device):
    config = ff.TransformerConfig(50, d_model=32, num_heads=2, num_encoder_layers=1, num_decoder_layers=1, d_ff=48)
    model = ff.Transformer(config).to(device)
    optimizer = ff.optim.AdamW(model.parameters())
    source, target = torch.randint(3, 50, (2, 2, 5), device=device)

    def step():
        model(source, target[:, :-1], labels=target[:, 1:]).backward()
        optimizer.step()
        model.generate(source, max_new_tokens=2, num_beams=2)

    assert not shapes_left_to_the_collector(step)
