"""A stack in one state and one kind of call, and what its calls have shown of its masks."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer._torch_compat import is_managed_by_fsdp
from fusedformer.adapters.installing import has_adapter
from fusedformer.adapters.observing.signatures import Signature, remember
from fusedformer.adapters.observing.sizes import BATCH, LENGTH, OTHER
from fusedformer.adapters.observing.twins import follow, must_be_called
from fusedformer.adapters.parts.describing import KEEPS_CHANGING
from fusedformer.adapters.refusal import Refusal
from fusedformer.adapters.unpadding.layers import KnownLayers, PackedLayer
from fusedformer.adapters.unpadding.own_code import MixesTokens
from fusedformer.adapters.unpadding.packing import AttentionKey, MaskForm, Packing, Visibility
from fusedformer.adapters.unpadding.stack_plan import MASKS, StackPlan, observe_stack, passes_masks_unread, plan_stack
from fusedformer.ops.support.guard import can_afford_finding, state_of

_MEMORY_ARGUMENTS = "encoder_hidden_states", "encoder_attention_mask"


class StackDescription:
    """Masks are read in its first calls. Once that has shown what each attention sees, it is given stand-ins for them.

    Those are 4-D, so transformers passes them on unread: it builds no mask, and does not wait for the GPU.
    """

    def __init__(self, stack: nn.Module, signature: Signature, plan: StackPlan) -> None:
        self.plan = plan
        self.is_checkpointed = any(
            vars(each).get("gradient_checkpointing") and each.training for each in stack.modules()
        )
        self.routes = {follow(stack, path): route for path, route in plan.routes.items()}
        self.interference = "it is checkpointed" if self.is_checkpointed else _interference_in(self.routes)
        self.known_layers: KnownLayers | None = {} if self.interference is None else None
        self._signature = signature
        self._may_take_stand_ins = plan.masks_are_plain
        self._forms: dict[str, MaskForm] = {}  # of the stand-ins, by argument
        self._visibilities: dict[AttentionKey, Visibility] = {}
        self._longest_read = 0  # they hold for the positions before this one

    def stand_ins(self, packing: Packing, extent: int) -> dict[str, Tensor]:
        """Return arguments to replace the masks, if there are any for this batch. `packing` then reads no mask."""
        if packing.has_holes or extent > self._longest_read:
            return {}
        packing.has_masks = False
        packing.visibilities = self._visibilities
        batch, length = packing.tokens.shape
        device = packing.tokens.places.device
        stand_ins = {}
        for name, form in self._forms.items():
            keys = packing.keys_of(is_cross=name in _MEMORY_ARGUMENTS)
            shape = batch, 1, length if form.has_queries else 1, keys.shape[1]
            stand_ins[name] = torch.empty_strided(shape, (0, 0, 0, 0), dtype=form.dtype, device=device)
        return stand_ins

    def learn(self, stack: nn.Module, packing: Packing, longest: int) -> None:
        """After a call that read its masks. `longest` is the length of its longest sequence."""
        if not self._may_take_stand_ins or packing.needs_masks or packing.has_holes or longest <= self._longest_read:
            return
        if {layer for layer, _ in packing.visibilities} != self.routes.keys():
            return
        given = [name for name, kind in self._signature.arguments if name in MASKS and kind is not None]
        forms = {str(name): packing.mask_form(is_cross=name in _MEMORY_ARGUMENTS) for name in given}
        if self._passes_on(stack, forms):
            self._forms = forms
            self._visibilities = packing.visibilities
            self._longest_read = longest
        else:
            self.stop_stand_ins()

    def read_masks_again(self) -> None:
        self._longest_read = 0

    def stop_stand_ins(self) -> None:
        self._may_take_stand_ins = False
        self._longest_read = 0

    def _passes_on(self, stack: nn.Module, forms: dict[str, MaskForm]) -> bool:
        """Whether the stack only hands such masks to its layers."""
        kinds = dict(self._signature.arguments)
        for name, form in forms.items():
            keys = OTHER if name in _MEMORY_ARGUMENTS else LENGTH
            kinds[name] = "tensor", (BATCH, 1, LENGTH if form.has_queries else 1, keys), form.dtype, False
        signature = self._signature._replace(arguments=tuple(kinds.items()))
        findings = state_of(stack).findings
        key = "stand-ins", signature
        if key not in findings:
            try:
                findings[key] = passes_masks_unread(observe_stack(stack, signature), _is_layer, self.plan)
            except Refusal:
                findings[key] = False
        return findings[key]


def describe_stack(stack: nn.Module, signature: Signature) -> StackDescription:
    """Raises a `Refusal` if it must compute its padding."""
    signature = _with_two_lengths(signature)
    state = state_of(stack)
    description = state.descriptions.get(signature)
    if description is not None and description.plan.watched.holds():
        return description
    plan = state.findings.get(signature)
    if plan is None or (isinstance(plan, StackPlan) and not plan.watched.holds()):
        if not can_afford_finding(stack):
            raise Refusal(KEEPS_CHANGING)
        try:
            plan = plan_stack(observe_stack(stack, signature), _is_layer, _mixes_tokens)
        except Refusal as refusal:
            plan = str(refusal)
        remember(state.findings, signature, plan)
    if isinstance(plan, str):
        raise Refusal(plan)
    description = StackDescription(stack, signature, plan)
    remember(state.descriptions, signature, description)
    return description


def _with_two_lengths(signature: Signature) -> Signature:
    """The memory's length is another than the tokens', even in a batch where the two are equal."""
    kinds: list[tuple[int | str, Any]] = []
    for name, kind in signature.arguments:
        if name in _MEMORY_ARGUMENTS and kind is not None:
            _, shape, dtype, requires_grad = kind
            kind = "tensor", (BATCH, OTHER, *shape[2:]), dtype, requires_grad
        kinds.append((name, kind))
    return signature._replace(arguments=tuple(kinds))


def _interference_in(layers: Iterable[nn.Module]) -> str | None:
    """Return what takes part in the layers' calls beside their own code, if anything does."""
    for layer in layers:
        for module in layer.modules():
            if is_managed_by_fsdp(module):
                return "it is sharded by FSDP"
            if must_be_called(module) or "forward" in vars(module):
                return f"{type(module).__name__} has hooks or a patched forward"
    return None


def _is_layer(module: nn.Module) -> bool:
    return has_adapter(module, PackedLayer)


def _mixes_tokens(module: nn.Module) -> bool:
    return has_adapter(module, MixesTokens)
