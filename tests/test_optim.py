import copy
import io
import math
import sys

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import fusedformer as ff
from tests.emulator import kernel_log
from tests.helpers import DEVICE, DTYPES, all_pairs, describe, randn

pytest_plugins = ["tests.emulator.fixtures"]
on_both = pytest.mark.usefixtures("either_backend")
SHAPES = [(), (0,), (3,), (4096,), (0, 2), (17, 241), (2, 3, 5)]


def parameters(shapes=SHAPES, dtype=torch.float32):
    return [randn(*shape, dtype=dtype) for shape in shapes]


def twins_of(params, dtype=torch.float64):
    return [param.detach().to(dtype, copy=True).requires_grad_() for param in params]


def give_gradients(params, *others, scale=1.0):
    for param, *twins in zip(params, *others, strict=True):
        param.grad = randn(*param.shape, dtype=param.dtype, scale=scale, trainable=False)
        for twin in twins:
            twin.grad = param.grad.to(twin.dtype, copy=True)


def on_device(*values):
    return tuple(torch.tensor(value, dtype=torch.float64, device=DEVICE) for value in values)


def assert_close(params, twins):
    """Each step moves a parameter by about the learning rate, which is never under 1e-3 here."""
    for param, twin in zip(params, twins, strict=True):
        torch.testing.assert_close(param.double(), twin.double(), rtol=1e-6, atol=1e-6)


SETTINGS = all_pairs(
    max_grad_norm=[None, 0.5, 1e6],
    amsgrad=[False, True],
    maximize=[False, True],
    weight_decay=[0.0, 0.3],
    betas=[(0.9, 0.999), (0.0, 0.5)],
    tensor_lr=[False, True],
    tensor_betas=[False, True],
)


@on_both
@pytest.mark.parametrize("setting", SETTINGS, ids=describe)
def test_follows_torch_with_groups_a_scheduler_and_missing_gradients(setting):
    options = {name: setting[name] for name in ("amsgrad", "maximize", "weight_decay", "betas")}
    limit, params = setting["max_grad_norm"], parameters()
    twins = twins_of(params)

    def groups(tensors):
        return [{"params": tensors[:4]}, {"params": tensors[4:], "lr": 0.03, "eps": 1e-3, "weight_decay": 0.1}]

    lr = torch.tensor(0.1, device=DEVICE) if setting["tensor_lr"] else 0.1
    betas = {"betas": on_device(*setting["betas"])} if setting["tensor_betas"] else {}
    ours = ff.optim.AdamW(groups(params), lr, **options | betas, max_grad_norm=limit)
    torchs = torch.optim.AdamW(groups(twins), 0.1, **options)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in (ours, torchs)]
    for step, scale in enumerate([3.0, 0.01, 1.0]):
        give_gradients(params, twins, scale=scale)
        params[step + 2].grad = twins[step + 2].grad = None
        ours.step()
        if limit:
            torch.testing.assert_close(ours.grad_norm, clip_grad_norm_(twins, limit).float())
        torchs.step()
        assert_close(params, twins)
        for scheduler in schedulers:
            scheduler.step()
    assert [ours.state[param]["step"].item() for param in params] == [3, 3, 2, 2, 2, 3, 3]


@on_both
@pytest.mark.parametrize("dtype", DTYPES)
def test_meets_the_accuracy_rule_beside_fp32_parameters(dtype):
    def stepped_by(make):
        def run(**inputs):
            params = [inputs[name].clone() for name in "ab"]
            optimizer = make(params)
            for step in range(2):
                for name, param in zip("ab", params, strict=True):
                    param.grad = inputs[f"grad {name}"][step].clone()
                if not isinstance(optimizer, ff.optim.AdamW):
                    clip_grad_norm_(params, 50.0)
                optimizer.step()
            state = optimizer.state[params[0]]
            return *params, *(state[name].to(params[0].dtype) for name in ("exp_avg", "exp_avg_sq"))

        return run

    inputs = {
        "a": randn(4099, dtype=dtype),
        "b": randn(9),
        "grad a": randn(2, 4099, dtype=dtype),
        "grad b": randn(2, 9),
    }
    options = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3}
    ff.testing.assert_accurate(
        stepped_by(lambda params: ff.optim.AdamW(params, **options, max_grad_norm=50.0)),
        stepped_by(lambda params: torch.optim.AdamW(params, **options)),
        {name: value.detach() for name, value in inputs.items()},
    )


@on_both
def test_any_layout():
    storage = randn(6, 40, trainable=False)
    views = [storage[0, 1:], storage[1:3, ::3], storage[3].view(5, 8).T, storage[4].view(5, 8), storage[5]]
    params = [view.requires_grad_() for view in views]
    twins, gaps = twins_of(params), storage[1:3, 1::3].clone()
    ours, torchs = ff.optim.AdamW(params, 0.1, max_grad_norm=1.0), torch.optim.AdamW(twins, 0.1)
    for _ in range(2):
        give_gradients(params, twins)
        params[3].grad = params[3].grad.T.contiguous().T
        params[4].grad, twins[4].grad = params[4].grad[:1].expand(40), twins[4].grad[0].repeat(40)
        ours.step()
        clip_grad_norm_(twins, 1.0)
        torchs.step()
        ours.state[params[3]]["exp_avg"] = ours.state[params[3]]["exp_avg"].T.contiguous().T
    assert_close(params, twins)
    assert torch.equal(storage[1:3, 1::3], gaps)


@on_both
@pytest.mark.parametrize("name", ["grad", "exp_avg_sq", "step"])
@pytest.mark.parametrize("change", [torch.Tensor.double, lambda x: x.t().contiguous().t()], ids=["dtype", "layout"])
def test_a_tensor_that_changes_between_steps_is_noticed(name, change):
    params = parameters([(5, 3), (4,)])
    twins = twins_of(params)
    ours, torchs = ff.optim.AdamW(params, 0.1), torch.optim.AdamW(twins, 0.1)
    for step in range(2):
        give_gradients(params, twins)
        if step:
            tensor = params[0].grad if name == "grad" else ours.state[params[0]][name]
            tensor.data = change(tensor)
        ours.step()
        torchs.step()
    assert_close(params, twins)


@on_both
@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_unscales_and_skips(unscale_first, limit):
    params = parameters([(5,), (300,)])
    twins = twins_of(params)
    ours, torchs = ff.optim.AdamW(params, 0.1, eps=0.1, max_grad_norm=limit), torch.optim.AdamW(twins, 0.1, eps=0.1)
    scaler = torch.amp.GradScaler(DEVICE)
    for overflows in True, False, True, False:
        give_gradients(params, twins)
        for param in params:
            param.grad = scaler.scale(param.grad)
        if overflows:
            params[1].grad[7] = math.inf
        else:
            clip_grad_norm_(twins, limit or math.inf)
            torchs.step()
        if unscale_first:
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()
        assert_close(params, twins)
    assert (ours.state[params[0]]["step"], scaler.get_scale()) == (2, 2**14)


@on_both
def test_a_nan_norm_shows_as_in_torch():
    params = parameters([(5,), (3,)])
    give_gradients(params)
    params[0].grad[0] = math.nan
    ff.optim.AdamW(params, max_grad_norm=1.0).step()
    assert params[1].isnan().all()


@on_both
def test_the_norm_of_fp16_gradients_does_not_overflow():
    (param,) = parameters([(400,)], torch.float16)
    param.grad = torch.full_like(param, 60_000)
    optimizer = ff.optim.AdamW([param], max_grad_norm=0.02)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(1.2e6)
    assert optimizer.state[param]["exp_avg"].tolist() == pytest.approx([1e-4] * 400, rel=2e-3)


@on_both
@pytest.mark.parametrize("amsgrad", [False, True])
def test_state_dict_goes_to_torch_and_back(amsgrad):
    params = parameters([(5,), (7, 3)])
    twins = twins_of(params)
    steady = torch.optim.AdamW(twins, 0.1, amsgrad=amsgrad)
    optimizer = torch.optim.AdamW(params, 0.1, amsgrad=amsgrad, foreach=True)
    for kind in ff.optim.AdamW, torch.optim.AdamW, ff.optim.AdamW, ff.optim.AdamW:
        give_gradients(params, twins)
        optimizer.step()
        steady.step()
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        optimizer = kind(params)
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    assert_close(params, twins)


@on_both
@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.filterwarnings("error::FutureWarning")
def test_small_fp16_gradients_move_as_far_as_in_fp64_across_a_save(amsgrad):
    params = [torch.zeros(203, dtype=torch.float16, device=DEVICE, requires_grad=True)]
    twins = twins_of(params)
    ours, torchs = ff.optim.AdamW(params, amsgrad=amsgrad), torch.optim.AdamW(twins, amsgrad=amsgrad)
    for _ in range(4):
        give_gradients(params, twins, scale=1e-4)
        ours.step()
        torchs.step()
        saved, ours = copy.deepcopy(ours.state_dict()), ff.optim.AdamW(params)
        ours.load_state_dict(saved)
    torch.testing.assert_close(params[0].double(), twins[0], rtol=0, atol=1e-5)


def test_loading_keeps_tensor_betas():
    params, betas = parameters([(5,)]), on_device(0.5, 0.6)
    optimizer = ff.optim.AdamW(params, betas=betas)
    optimizer.load_state_dict(torch.optim.AdamW(params).state_dict())
    assert [id(beta) for beta in optimizer.param_groups[0]["betas"]] == [id(beta) for beta in betas]
    assert [beta.item() for beta in betas] == [0.9, 0.999]


@pytest.mark.parametrize(
    "setting", [{"max_grad_norm": 1.0}, {"differentiable": True}, {"decoupled_weight_decay": False}]
)
def test_a_group_setting_that_a_step_would_ignore_is_refused(setting):
    params, (name,) = parameters([(5,)]), setting
    with pytest.raises(ValueError, match=name):
        ff.optim.AdamW([{"params": params, **setting}])
    optimizer = ff.optim.AdamW(params)
    optimizer.param_groups[0].update(setting)
    with pytest.raises(ValueError, match=name):
        optimizer.step()


def test_loading_keeps_a_tensor_learning_rate():
    params, lr = parameters([(5,), (3,)]), torch.tensor(1.0, device=DEVICE)
    optimizer = ff.optim.AdamW([{"params": params[:1]}, {"params": params[1:]}], lr)
    saved = torch.optim.AdamW([{"params": params[:1], "lr": 0.25}, {"params": params[1:], "lr": 0.5}])
    optimizer.load_state_dict(saved.state_dict())
    assert optimizer.param_groups[0]["lr"] is lr
    assert [group["lr"].item() for group in optimizer.param_groups] == [0.25, 0.5]


def test_a_copy_still_clips():
    assert copy.deepcopy(ff.optim.AdamW(parameters(), max_grad_norm=2.0)).max_grad_norm == 2.0


@on_both
def test_closure_hooks_and_version_counter():
    (param,) = parameters([(5,)])
    optimizer, seen = ff.optim.AdamW([param]), []
    optimizer.register_step_post_hook(lambda *_: seen.append(1))
    assert optimizer.step() is None
    assert not optimizer.state
    stale = param.square().sum()
    assert optimizer.step(lambda: (param.sum().backward(), "loss")[1]) == "loss"
    assert len(seen) == 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_fp64_takes_the_torch_path():
    params = parameters([(50,)], torch.float64)
    twins = twins_of(params)
    give_gradients(params, twins)
    ff.optim.AdamW(params, max_grad_norm=1.0).step()
    clip_grad_norm_(twins, 1.0)
    torch.optim.AdamW(twins).step()
    torch.testing.assert_close(params, twins, rtol=1e-13, atol=1e-13)


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_sharded_parameters_take_the_torch_path(monkeypatch):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())
    try:
        mesh, twins = init_device_mesh("cpu", (1,)), [randn(4, 3, device="cpu"), randn(5, device="cpu")]
        params = [DTensor.from_local(twin.detach().clone(), mesh, [Shard(0)]).requires_grad_() for twin in twins]
        for param, twin in zip(params, twins, strict=True):
            twin.grad = torch.randn_like(twin)
            param.grad = DTensor.from_local(twin.grad.clone(), mesh, [Shard(0)])
        ours = ff.optim.AdamW(params, 0.1, eps=0.1, max_grad_norm=1.0)
        ours.step()
        torch.testing.assert_close(ours.grad_norm, clip_grad_norm_(twins, 1.0))
        torch.optim.AdamW(twins, 0.1, eps=0.1).step()
        assert_close([param.to_local() for param in params], twins)
    finally:
        torch.distributed.destroy_process_group()


def launched_by(step):
    if DEVICE == "cpu":
        before = len(kernel_log())
        step()
        return kernel_log()[before:]
    with torch.profiler.profile() as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    on_gpu = (event for event in profile.events() if event.device_type.name == "CUDA" and not event.is_user_annotation)
    return [event.name for event in on_gpu if not event.name.startswith("Memcpy")]


@pytest.mark.usefixtures("extension_calls")
def test_two_launches_for_any_number_of_tensors():
    params = parameters([(size % 7,) for size in range(700)])
    twins = twins_of(params)
    ours = ff.optim.AdamW([{"params": [param]} for param in params], 0.1, max_grad_norm=1.0)
    torchs = torch.optim.AdamW(twins, 0.1)
    for _ in range(2):
        give_gradients(params, twins)
        launches = launched_by(ours.step)
        clip_grad_norm_(twins, 1.0)
        torchs.step()
    assert len(launches) == 2
    assert_close(params, twins)


def test_bad_input():
    (param,) = parameters([(5,)])
    for limit in 0, -1.0, math.nan:
        with pytest.raises(ValueError, match="max_grad_norm must be positive"):
            ff.optim.AdamW([param], max_grad_norm=limit)
    with pytest.raises(ValueError, match="differentiable=True is not supported"):
        ff.optim.AdamW([param], differentiable=True)
    optimizer = ff.optim.AdamW([param])
    param.grad = torch.ones_like(param).to_sparse()
    with pytest.raises(TypeError, match="gradients must be dense and real"):
        optimizer.step()
    param.grad = torch.ones_like(param)
    optimizer.state[param]["exp_avg"] = torch.ones(4)
    with pytest.raises(ValueError, match=r"a parameter has shape \[5\], but its exp_avg has \[4\]"):
        optimizer.step()


@pytest.mark.gpu
@on_both
def test_a_cuda_graph_follows_the_learning_rate():
    params, lr = parameters([(5,), (9000,)]), torch.tensor(0.1, device=DEVICE)
    twins = twins_of(params)
    ours, torchs = ff.optim.AdamW(params, lr, max_grad_norm=1.0), torch.optim.AdamW(twins)
    give_gradients(params, twins)
    ours.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    clip_grad_norm_(twins, 1.0)
    for rate in 0.1, 0.05, 0.01:
        if rate != 0.1:
            torch._foreach_copy_([param.grad for param in params], [3 * twin.grad for twin in twins])
            lr.fill_(rate)
            graph.replay()
        torchs.param_groups[0]["lr"] = rate
        torchs.step()
    assert_close(params, twins)


@pytest.mark.gpu
@pytest.mark.usefixtures("extension_calls")
def test_a_cuda_graph_follows_the_betas():
    params, betas = parameters([(9,)]), on_device(0.9, 0.999)
    twins = twins_of(params)
    ours, torchs = ff.optim.AdamW(params, 0.1, betas), torch.optim.AdamW(twins, 0.1)
    assert ours.runs_kernel
    give_gradients(params, twins)
    ours.step()
    torchs.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    torchs.param_groups[0]["betas"] = 0.5, 0.7
    for beta, value in zip(betas, (0.5, 0.7), strict=True):
        beta.fill_(value)
    graph.replay()
    torchs.step()
    assert_close(params, twins)
