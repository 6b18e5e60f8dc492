"""Inference on a model that FSDP2 has sharded."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn

Method = TypeVar("Method", bound=Callable[..., Any])


def like_forward(method: Method) -> Method:
    """FSDP2 gathers the root's parameters only around `forward`. This has it do so around `method` too."""

    @functools.wraps(method)
    def gathered(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(type(model), "reshard"):
            return method(model, *args, **kwargs)
        from torch.distributed.fsdp import register_fsdp_forward_method  # slow to import

        if not hasattr(model, "_call_gathered"):
            model._call_gathered = lambda call: call()
            register_fsdp_forward_method(model, "_call_gathered")
        return model._call_gathered(lambda: method(model, *args, **kwargs))

    return cast(Method, gathered)


class Ranks:
    """The processes that share a module's parameters. Each call of it gathers those, so all must call it as often."""

    def __init__(self, module: nn.Module) -> None:
        parameters = module.parameters() if dist.is_available() and dist.is_initialized() else ()
        sharded: Any = next((parameter for parameter in parameters if hasattr(parameter, "device_mesh")), None)
        self._device = None
        self._groups = []
        if sharded is not None:
            axes = [axis for axis, placement in enumerate(sharded.placements) if not placement.is_replicate()]
            self._device = sharded.device_mesh.device_type
            self._groups = [sharded.device_mesh.get_group(axis) for axis in axes]

    @property
    def share(self) -> bool:
        return bool(self._groups)

    def any(self, holds: bool) -> bool:
        for group in self._groups:
            flag = torch.tensor(int(holds), device=self._device)
            dist.all_reduce(flag, group=group)
            holds = bool(flag)
        return holds
