"""Padded batches for the tiny models, and the comparison of a training step with stock's."""

import torch
import transformers

from tests.adapters.models import MODELS, VOCABULARY, build
from tests.helpers import DEVICE

MASKS = {
    "right": ["1111111", "1111000", "1100000"],
    "left": ["1111111", "0001111", "0000011"],
    "holes": ["1111111", "1101100", "1000101"],
    "empty row": ["1111111", "0000000", "1110000"],
    "none": ["1111111"] * 3,
}


def two_layers(family, head=None, **options):
    """So that packed tokens pass from one layer to the next."""
    deep = {name: 2 for name in MODELS[family][1] if name.endswith(("layer", "layers"))}
    model = build(family, **deep | options)
    if head is None:
        return model
    other = getattr(transformers, type(model.config).__name__.removesuffix("Config") + head)(model.config)
    other.base_model.load_state_dict(model.base_model.state_dict(), strict=False)
    return other.to(DEVICE).eval()


def mask_of(padding):
    return torch.tensor([[int(digit) for digit in row] for row in MASKS[padding]], device=DEVICE)


def examples(model, padding="right", decoder_mask=False):
    """With a label wherever it is predicted from a real token."""
    mask = mask_of(padding)
    ids = torch.randint(3, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(1)).to(DEVICE) * mask
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    if model.config.is_encoder_decoder:
        target_mask = (mask if decoder_mask else mask_of("right")).roll(1, 0)[:, :6]
        inputs["labels"] = (ids.flip(1)[:, :6] % 40 + 3).masked_fill(target_mask == 0, -100)
        if decoder_mask:
            inputs |= {"decoder_attention_mask": target_mask, "decoder_input_ids": ids[:, 1:] % 40 + 3}
    elif model.can_generate():
        inputs["labels"][:, 1:].masked_fill_(mask[:, :-1] == 0, -100)
    return inputs


def real_outputs(inputs):
    if "decoder_attention_mask" in inputs:
        return inputs["decoder_attention_mask"].bool()
    return inputs["attention_mask"].bool() if inputs["labels"].shape[1] == 7 else inputs["labels"] != -100


def step(model, inputs, **options):
    model.zero_grad()
    output = model(**inputs, **options)
    output.loss.backward()
    return output, {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_same_step(model, stock, inputs, **options):
    (ours, our_gradients), (theirs, their_gradients) = step(model, inputs, **options), step(stock, inputs, **options)
    torch.testing.assert_close(ours.loss, theirs.loss.float())
    torch.testing.assert_close(our_gradients, their_gradients, atol=2e-5, rtol=1e-4, check_dtype=False)
    if ours.logits is not None:
        real = real_outputs(inputs) if ours.logits.dim() == 3 else slice(None)
        torch.testing.assert_close(ours.logits[real], theirs.logits[real].float(), atol=2e-5, rtol=1e-4)
    return ours, theirs
