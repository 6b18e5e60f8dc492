"""AdamW with the clipping of the gradients' global norm built in."""

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw as torch_adamw
from torch.optim.optimizer import ParamsT

from fusedformer import _torch_compat
from fusedformer.kernels.cuda import adamw as kernel
from fusedformer.kernels.cuda.adamw import Group, moment_dtype
from fusedformer.ops.support.backends import KERNEL_DTYPES, use_extension

__all__ = ["AdamW"]

_MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


class AdamW(torch.optim.AdamW):
    """`clip_grad_norm_(params, max_grad_norm)` and `torch.optim.AdamW` as one step that never waits for the GPU.

    The arguments and the `state_dict` are torch's. The step is always fused and capturable, whatever `foreach`,
    `fused` and `capturable` say. A CUDA graph follows an `lr` or `betas` that are tensors on the device.
    The moments of an fp16 parameter are fp32.

    The norm spans all groups, and a step leaves its value before clipping in `grad_norm`. The step uses up `.grad`:
    the torch path scales it in place, as `clip_grad_norm_` does, and the kernel saves that write.
    """

    grad_norm: Tensor | None = None
    _step_supports_amp_scaling = True  # GradScaler then hands over `grad_scale` and `found_inf`, and does not sync

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        if differentiable:
            raise ValueError("AdamW: differentiable=True is not supported; use torch.optim.AdamW")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"AdamW: max_grad_norm must be positive, or None for no clipping, not {max_grad_norm}")
        if not all(isinstance(beta, Tensor) for beta in betas):
            betas = float(betas[0]), float(betas[1])
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, fused=True)
        self.max_grad_norm = max_grad_norm

    @property
    def runs_kernel(self) -> bool:
        """Whether steps run in the CUDA extension. The torch path cannot capture `betas` that are on the device."""
        params = [param for group in self.param_groups for param in group["params"] if param.requires_grad]
        return bool(params) and _use_kernel(params)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_group(param_group)
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"max_grad_norm": self.max_grad_norm}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but `lr` and `betas` that are tensors stay those tensors: schedulers and graphs hold them."""
        places_of_groups = [(group["lr"], *group["betas"]) for group in self.param_groups]
        loaded: dict[str, Any] = {}

        def prepare(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            # Marked as fused, torch's own checkpoints get their step counts moved to the device.
            groups = [group | {"fused": True, "foreach": None} for group in saved["param_groups"]]
            loaded.update(saved, param_groups=groups)
            return loaded

        with self.register_load_state_dict_pre_hook(prepare), warnings.catch_warnings():  # after the caller's hooks
            # The moments get their dtype below or in the next step, whichever torch gives them.
            warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts", FutureWarning)
            super().load_state_dict(state_dict)
        filled: dict[int, float] = {}
        for group, saved, places in zip(self.param_groups, loaded["param_groups"], places_of_groups, strict=True):
            values = zip(places, (group["lr"], *group["betas"]), strict=True)
            lr, *betas = (_put_in_place(place, float(value), filled) for place, value in values)
            group["lr"] = lr
            group["betas"] = tuple(betas)
            for param, key in zip(group["params"], saved["params"], strict=True):
                if param.dtype == torch.float16:  # torch has rounded its moments to fp16
                    for name in loaded["state"].get(key, {}).keys() & _MOMENTS:
                        self.state[param][name] = loaded["state"][key][name].to(param.device, torch.float32)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        params: list[Tensor] = []
        groups: list[Group] = []
        for group in self.param_groups:
            _check_group(group)
            if live := [param for param in group["params"] if param.grad is not None]:
                params += live
                groups.append(self._gather(group, live))
        if not params:
            self.grad_norm = None
            return loss

        update = kernel.update if _use_kernel(params) else _torch_update
        scaler = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        self.grad_norm = update(groups, self.max_grad_norm, *(_on_device(value, params[0]) for value in scaler))
        for param, updated in zip(params, [each for group in groups for each in group.params], strict=True):
            if updated is not param:
                param.copy_(updated)
        torch.autograd.graph.increment_version(params)
        return loss

    def _gather(self, settings: dict[str, Any], params: list[Tensor]) -> Group:
        """Returns a group's tensors, each with its parameter's device and layout: both backends walk raw memory."""
        names = _MOMENTS if settings["amsgrad"] else _MOMENTS[:2]
        states = [self.state[param] for param in params]
        grads: list[Any] = [param.grad for param in params]
        steps, *moments = ([state.get(name) for state in states] for name in ("step", *names))
        if not _all_conform(params, steps, [grads, *moments]):
            conformed = [self._conform(param, names) for param in params]
            params, grads, steps, *moments = map(list, zip(*conformed, strict=True))
        return Group(settings, params, grads, steps, moments)

    def _conform(self, param: Tensor, names: Sequence[str]) -> tuple[Tensor, ...]:
        """Returns the parameter, its gradient, its step count and its moments, made or copied where need be."""
        grad = param.grad
        assert grad is not None
        if grad.layout != torch.strided or not param.is_floating_point():
            raise TypeError(f"AdamW: gradients must be dense and real, but one is {grad.layout} {grad.dtype}")
        state = self.state[param]
        if not param.is_contiguous() and torch.empty_like(param, device="meta").stride() != param.stride():
            param = param.contiguous()  # it has gaps
        layout = _layout(param)
        wide = moment_dtype(param.dtype)
        for name in names:
            moment = state.get(name)
            if moment is None:
                _refuse_capture(param)
                state[name] = torch.zeros_like(param, dtype=wide)
            elif moment.dtype != wide or _layout(moment) != layout:
                state[name] = _like(param, moment, name, wide)
        step = state.get("step")
        if step is None or step.dtype != torch.float32 or step.device != param.device:
            state["step"] = torch.full((), 0 if step is None else step, dtype=torch.float32, device=param.device)
        if grad.dtype != param.dtype or _layout(grad) != layout:
            grad = _like(param, grad, "gradient", param.dtype)
        return param, grad, state["step"], *(state[name] for name in names)


def _all_conform(params: list[Tensor], steps: list[Any], others: list[list[Any]]) -> bool:
    """Whether no tensor needs `_conform`. Checking a whole list at a time takes the host half as long."""
    describe = operator.attrgetter("dtype", "device", "shape")
    expected = list(map(describe, params))
    try:
        return (
            all(dtype in (torch.float32, torch.bfloat16) for dtype, _, _ in expected)
            and [(step.dtype, step.device) for step in steps] == [(torch.float32, device) for _, device, _ in expected]
            and all(list(map(describe, tensors)) == expected for tensors in others)
            and all(all(map(Tensor.is_contiguous, tensors)) for tensors in (params, *others))
        )
    except AttributeError:  # None, for state that is not made yet
        return False


def _check_group(group: dict[str, Any]) -> None:
    """Refuse what a step could not honour."""
    if "max_grad_norm" in group:
        raise ValueError("AdamW: max_grad_norm clips the norm of all groups together; give it to AdamW, not to a group")
    if group.get("differentiable") or not group.get("decoupled_weight_decay", True):
        raise ValueError("AdamW: a group cannot have differentiable=True or decoupled_weight_decay=False")


def _put_in_place(place: Tensor | float, value: float, filled: dict[int, float]) -> Tensor | float:
    """Returns `value`, put in `place` if that is a tensor. `filled` has what each tensor has been given so far."""
    if not isinstance(place, Tensor):
        return value
    if filled.setdefault(id(place), value) == value:
        return place.fill_(value)
    return torch.full_like(place, value)  # the groups shared one tensor, and now differ


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.shape, tensor.is_contiguous() or tensor.stride()


def _like(param: Tensor, tensor: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    if tensor.shape != param.shape:
        raise ValueError(f"AdamW: a parameter has shape {list(param.shape)}, but its {name} has {list(tensor.shape)}")
    return torch.empty_like(param, dtype=dtype).copy_(tensor)


def _refuse_capture(param: Tensor) -> None:
    if param.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("AdamW: take one step before capturing a CUDA graph, or each replay would zero the state")


def _on_device(value: Tensor | None, param: Tensor) -> Tensor | None:
    return None if value is None else value.to(param.device, torch.float32).reshape(())


def _use_kernel(params: Sequence[Tensor]) -> bool:
    return use_extension("AdamW", params[0], _why_unsupported(params))


def _why_unsupported(params: Sequence[Tensor]) -> str | None:
    for kind, device, dtype in {(type(param), param.device, param.dtype) for param in params}:
        if kind not in (Tensor, torch.nn.Parameter):
            return f"a parameter is a {kind.__name__}"
        if device != params[0].device:
            return "the parameters are on several devices"
        if dtype not in KERNEL_DTYPES:
            return f"there is no kernel for {dtype}"
    return None


def _global_norm(grads: list[Tensor]) -> Tensor:
    kinds, devices, dtypes = zip(*{(type(grad), grad.device, grad.dtype) for grad in grads}, strict=True)
    wide = torch.float64 if torch.float64 in dtypes else torch.float32
    if set(kinds) == {Tensor} and len(set(devices)) == 1:
        return torch.linalg.vector_norm(torch.stack(list(_torch_compat.norm_of_each(grads, wide))))
    # Sharded tensors cannot take the call above with a dtype.
    norm: Any = torch.nn.utils.get_total_norm([grad.to(wide) for grad in grads])
    return norm.full_tensor() if hasattr(norm, "full_tensor") else norm


def _torch_update(
    groups: Sequence[Group], max_grad_norm: float | None, grad_scale: Tensor | None, found_inf: Tensor | None
) -> Tensor | None:
    """Returns the gradients' norm, if it clips. Clipping shares the fused kernel's division by a loss scale."""
    norm = None
    divisor = grad_scale
    if max_grad_norm is not None:
        all_grads = [grad for group in groups for grad in group.grads]
        scale = 1 if grad_scale is None else grad_scale
        norm = _global_norm(all_grads) / scale
        divisor = ((norm + 1e-6) / max_grad_norm).clamp(min=1) * scale
    for group in groups:
        is_fp16 = [param.dtype == torch.float16 for param in group.params]
        _fused_step(_select(group, [index for index, fp16 in enumerate(is_fp16) if not fp16]), divisor, found_inf)
        for index, (param, grad) in enumerate(zip(group.params, group.grads, strict=True)):
            if is_fp16[index]:  # torch's kernel wants one dtype; one copy at a time saves memory
                wide = _select(group, [index])._replace(params=[param.float()], grads=[grad.float()])
                _fused_step(wide, divisor, found_inf)
                param.copy_(wide.params[0])
    return norm


def _select(group: Group, indices: list[int]) -> Group:
    lists = group.params, group.grads, group.steps, *group.moments
    params, grads, steps, *moments = ([tensors[index] for index in indices] for tensors in lists)
    return Group(group.settings, params, grads, steps, moments)


def _fused_step(group: Group, divisor: Tensor | None, found_inf: Tensor | None) -> None:
    settings, params, grads, steps, (exp_avgs, exp_avg_sqs, *largest) = group
    if not params:
        return
    if divisor is not None and divisor.dtype == torch.float64:  # the kernel takes only fp32
        _torch_compat.divide_each(grads, divisor)
        divisor = None
    beta1, beta2 = map(float, settings["betas"])
    torch_adamw(
        params,
        grads,
        exp_avgs,
        exp_avg_sqs,
        largest[0] if largest else [],
        steps,
        fused=True,
        grad_scale=divisor,
        found_inf=found_inf,
        beta1=beta1,
        beta2=beta2,
        **{name: settings[name] for name in ("amsgrad", "lr", "weight_decay", "eps", "maximize")},
    )
