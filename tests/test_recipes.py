"""docs/recipes.md, a recipe at a time. These tests download."""

import re

import pytest
import torch
import transformers

import fusedformer as ff
from tests.test_docs import RECIPES, snippets

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)

    def run(word):
        (recipe,) = [snippet for snippet in snippets(RECIPES) if word in snippet]
        for module in re.findall(r"^import (\w+)", recipe, re.MULTILINE):
            pytest.importorskip(module)
        exec(compile(recipe, RECIPES.name, "exec"), {"__name__": "__main__"})

    return run


@pytest.mark.parametrize("trainer", ["transformers.Trainer", "SentenceTransformerTrainer", "SFTTrainer"])
def test_a_recipe_trains_without_its_padding(trainer, run, monkeypatch):
    """Zeros at padded positions show that a stack ran unpadded."""
    padding_is_zero = []
    swap = ff.swap

    def note(hidden, mask):
        assert not mask.all()
        padding_is_zero.append(not hidden[mask == 0].any())

    def watch_stack(module, args, kwargs, output):
        note(output[0], kwargs["attention_mask"])

    def swap_and_watch(model, **options):
        report = swap(model, **options)
        if isinstance(model, torch.nn.Sequential):  # sentence-transformers calls `forward` itself, past any hook
            model[0].register_forward_hook(lambda _, __, out: note(out["token_embeddings"], out["attention_mask"]))
        for module in model.modules():
            if isinstance(module, transformers.BertModel | transformers.LlamaModel):
                module.register_forward_hook(watch_stack, with_kwargs=True)
        return report

    monkeypatch.setattr(ff, "swap", swap_and_watch)
    run(trainer)
    assert len(padding_is_zero) >= 2
    assert all(padding_is_zero)


def test_what_is_shipped_is_a_stock_model(run):
    pytest.importorskip("onnxscript")
    run("torch.onnx.export")
    assert transformers.AutoConfig.from_pretrained("merged").architectures == ["BertModel"]
