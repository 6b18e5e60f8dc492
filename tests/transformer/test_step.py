import copy
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fusedformer as ff
from fusedformer.ops.backends import log_once
from tests.helpers import DEVICE, OpCalls, bytes_in, kernels_running, saved_for_backward
from tests.transformer.graph_stand_in import graphs_in_use
from tests.transformer.models import PAD, build, gradients, scrambled, sentences, translation_batch

CAPACITIES = ff.Capacity(24, 4, 9), ff.Capacity(32, 4, 10), ff.Capacity(32, 4, 10)


def packed_batch(source_lengths, target_lengths):
    batch = translation_batch(sentences(source_lengths), sentences(target_lengths))
    return [ff.Packed.from_padded(ids, PAD) for ids in batch]


def test_one_graph_serves_every_batch_and_follows_the_schedule():
    batches = [packed_batch(*lengths) for lengths in [([3, 4], [2, 5]), ([9], [1]), ([1, 2, 3], [9, 0, 4])] * 2][:5]
    model = build("checkpointed", num_heads=1)
    eager = copy.deepcopy(model)

    def schedule_for(module):
        optimizer = ff.optim.AdamW(module.parameters(), 0.01, eps=1e-3)
        return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    schedule, expected = schedule_for(eager), []
    for batch in batches:
        expected.append(eager(*batch, label_smoothing=0.1))
        expected[-1].backward()
        schedule.optimizer.step()
        schedule.optimizer.zero_grad()
        schedule.step()

    schedule, losses = schedule_for(model), []
    step = ff.GraphedStep(model, schedule.optimizer, CAPACITIES, label_smoothing=0.1)
    with kernels_running(), graphs_in_use() as graphs:
        for batch in batches:
            losses.append(step(*batch))
            schedule.step()
    assert len(graphs) == 1
    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


def test_replays_draw_new_masks_and_loaded_state_gets_a_new_graph():
    model, batch = build(num_heads=1, dropout=0.3), packed_batch([3, 4], [2, 5])
    optimizer = ff.optim.AdamW(model.parameters(), 0.0)
    step = ff.GraphedStep(model, optimizer, CAPACITIES, autocast=torch.bfloat16)
    with kernels_running(), graphs_in_use() as graphs:
        assert len({step(*batch).item() for _ in range(3)}) == 3
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        step(*batch)
        step(*batch)
    assert len(graphs) == 2
    assert {int(state["step"]) for state in optimizer.state.values()} == {5}


@pytest.mark.parametrize(
    "change",
    [
        lambda model, optimizer: model.encoder.eval(),
        lambda model, optimizer: setattr(optimizer, "max_grad_norm", 0.5),
        lambda model, optimizer: optimizer.param_groups[0].update(betas=(0.5, 0.5)),
    ],
)
def test_a_changed_setting_is_not_replayed_stale(change, caplog):
    model, batch = build(), packed_batch([3], [2])
    optimizer = ff.optim.AdamW(model.parameters())
    step = ff.GraphedStep(model, optimizer, CAPACITIES)
    log_once.cache_clear()
    with graphs_in_use() as graphs:
        step(*batch)
        change(model, optimizer)
        step(*batch)
    assert not graphs
    assert "running eagerly" in caplog.text


def test_the_step_refuses_what_it_cannot_serve():
    model = build()
    step = ff.GraphedStep(model, ff.optim.AdamW(model.parameters()), ff.Capacity(8, 2, 8))
    with pytest.raises(ValueError, match="needs tokens=9, but the capacity has tokens=8"):
        step(*packed_batch([4, 5], [1, 1]))
    with pytest.raises(ValueError, match="pass the labels"):
        step(*packed_batch([4], [1])[:2])
    with pytest.raises(TypeError, match=r"each an ff\.Packed"):
        step(*translation_batch([[3]], [[4]]))


def test_the_gradient_of_stacked_projections_is_never_copied_together(launches):
    model = build()
    with torch.autocast(DEVICE, torch.bfloat16), OpCalls() as forward:
        loss = model(*packed_batch([3, 4], [2, 5]))
    with OpCalls() as backward:
        loss.backward()
    assert not {"cat", "stack", "slice_backward"} & set(backward.names())
    assert forward.names().count("_foreach_copy_") == backward.names().count("_foreach_copy_") == 2


@pytest.mark.parametrize(
    ("variant", "compiler"),
    [
        ("post-norm", "aot_eager"),
        *(pytest.param(variant, "aot_eager", marks=pytest.mark.slow) for variant in ("rotary", "checkpointed")),
        pytest.param("pre-norm", "inductor", marks=pytest.mark.slow),
    ],
)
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
