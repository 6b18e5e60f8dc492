"""Every text architecture of the installed transformers, tiny: unpadding saves work, and never changes a result."""

import contextlib
import functools
import warnings

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.auto import modeling_auto

import fusedformer as ff
from tests.adapters.zoo import without_dropout

pytestmark = pytest.mark.slow

SIZES = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size"], 32),
    **dict.fromkeys(["intermediate_size", "d_ff", "hidden_dim", "ffn_dim"], 48),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer", "n_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_heads", "n_head", "n_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["head_dim", "moe_intermediate_size"], 16),
    "vocab_size": 96,
    "pad_token_id": 0,
    "initializer_range": 0.2,
}
NAMES = sorted({*modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES})
MOST_PARAMETERS = 2e7
# Their names are examples: no table in the package lists them.
MUST_GAIN = {"mpnet", "deberta-v2", "albert", "nomic_bert", "gemma2", "gemma3_text", "mixtral", "qwen3_moe"}


def tiny(name):
    """None for an architecture that these sizes do not make small, or that does not run with them."""
    with contextlib.suppress(Exception):
        defaults = transformers.AutoConfig.for_model(name)
        if defaults.is_encoder_decoder or defaults.sub_configs:
            return None
        sizes = {key: size for key, size in SIZES.items() if key in defaults.to_dict()}
        config = without_dropout(transformers.AutoConfig.for_model(name, **sizes))
        with torch.device("meta"):
            if transformers.AutoModel.from_config(config).num_parameters() > MOST_PARAMETERS:
                return None
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(config).eval()
        with torch.no_grad():
            if model(input_ids=torch.tensor([[5, 6, 7]]), use_cache=False)[0].isfinite().all():
                return model
    return None


def results(model, lengths):
    """The real tokens' outputs, and all gradients in one vector."""
    generator = torch.Generator().manual_seed(1)
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(3, 90, real.shape, generator=generator) * real
    model.zero_grad()
    out = model(input_ids=ids, attention_mask=real.long(), use_cache=False)[0][real]
    (out * torch.randn(out.shape, generator=generator)).sum().backward()
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in model.parameters()]
    return out.detach(), torch.cat([x.flatten() for x in gradients])


def matmul_work(model):
    with FlopCounterMode(display=False) as counter:
        real = torch.arange(16) < torch.tensor([[16], [5], [9]])
        model(input_ids=real * 3, attention_mask=real.long(), use_cache=False)
    return counter.get_total_flops()


def agrees(model, swap):
    """Whether a swap changes nothing. The first call reads the masks, and later ones need not."""
    batches = [16, 5, 9], [3, 16], [7, 2]
    ff.restore(model)
    expected = [each for lengths in batches for each in results(model, lengths)]
    swap()
    found = [each for lengths in batches for each in results(model, lengths)]
    return all((ours - theirs).norm() <= 2e-4 * theirs.norm() for ours, theirs in zip(found, expected, strict=True))


def outcome_of(model):
    swap = functools.partial(ff.swap, model, unpad=True)
    try:
        report = swap()
    except ValueError as error:
        return "pads" if "nothing to fuse" in str(error) else f"raises {error}"
    if "unpadding" not in {entry.part for entry in report.fused}:
        return "pads"
    # MobileBERT has no real norm, so with random weights its gradients in fp32 are mostly rounding.
    if not agrees(model, swap) and not agrees(model.double(), swap):
        return "differs"
    work = matmul_work(model)
    ff.restore(model)
    return "gains" if work < 0.9 * matmul_work(model) else "pads"


def test_most_do_less_work_and_none_differs(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # whose matmuls the counter does not know
    warnings.simplefilter("ignore")
    outcomes = {name: outcome_of(model) for name in NAMES if (model := tiny(name)) is not None}
    assert not {name: outcome for name, outcome in outcomes.items() if outcome not in ("gains", "pads")}
    gaining = {name for name, outcome in outcomes.items() if outcome == "gains"}
    assert gaining >= MUST_GAIN
    assert len(gaining) >= 120
