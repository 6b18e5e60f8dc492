import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fusedformer as ff
from tests.helpers import DEVICE, OpCalls, bytes_in, saved_for_backward
from tests.transformer.models import build, gradients, packed_batch, scrambled, sentences, translation_batch


def test_the_gradient_of_stacked_projections_is_never_copied_together(launches):
    model = build()
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = model(*packed_batch([3, 4], [2, 5]))
    with OpCalls() as backward:
        loss.backward()
    assert not {"cat", "stack", "slice_backward"} & set(backward.names())


@pytest.mark.parametrize(
    ("variant", "compiler"),
    [
        ("post-norm", "aot_eager"),
        *(pytest.param(variant, "aot_eager", marks=pytest.mark.slow) for variant in ("rotary", "checkpointed")),
        pytest.param("pre-norm", "inductor", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_compiles_whole_and_once(backend, variant, compiler):
    torch.compiler.reset()
    model, counter = scrambled(build(variant, num_heads=2, num_kv_heads=1)), CompileCounterWithBackend(compiler)
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for lengths in [([3, 4], [2, 3]), ([9, 2, 5], [4, 1, 7]), ([35, 2], [20, 70])]:
        batch = pickle.loads(pickle.dumps(packed_batch(*lengths)))  # as from a loader's worker
        loss = compiled(*batch)
        with ff.backend("torch"):
            expected = model(*batch)
            expected_gradients = gradients(model, expected)
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(gradients(model, loss), expected_gradients)
    assert counter.frame_count == 1


@pytest.mark.slow
def test_padded_batches_compile_too(backend):
    torch.compiler.reset()
    model, batch = build(dropout=0.1).eval(), translation_batch(sentences([3, 5]), sentences([4, 1]))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(compiled(*batch[:2]), model(*batch[:2]), atol=0.05, rtol=0)
        assert compiled.train()(*batch).isfinite()


@pytest.mark.slow
def test_base_keeps_far_less_for_backward_than_nn_transformer():
    """All but the weights' casts grows with the tokens, so two small batches give the bytes of a large one."""
    config = ff.TransformerConfig(37_000)

    def kept(model, count):
        batch = translation_batch(sentences([25] * count), sentences([24] * count))
        with torch.autocast(DEVICE, torch.bfloat16), saved_for_backward() as saved:
            loss = model(*batch)
        assert loss.requires_grad
        parameters = {parameter.data_ptr() for parameter in model.parameters()}
        return bytes_in({address: tensor for address, tensor in saved.items() if address not in parameters})

    def at_25k_tokens(model):
        small, large = kept(model, 2), kept(model, 4)
        return small + (large - small) * (1000 - 2) / 2

    with ff.testing.compile_for("sm_90") as launches:
        ours = at_25k_tokens(ff.Transformer(config).to(DEVICE))
    assert launches
    theirs = at_25k_tokens(ff.reference.TorchTransformer(config).to(DEVICE))
    assert ours <= 0.5 * theirs
