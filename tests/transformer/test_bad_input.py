import dataclasses

import pytest
import torch

import fusedformer as ff
from tests.transformer.models import build, packed_batch, tiny_config, translation_batch

IDS = torch.tensor([[3, 4, 5], [6, 7, 0]])
PACKED = ff.Packed(torch.tensor([3, 4, 5]), torch.tensor([0, 2, 3], dtype=torch.int32), 2)
FRAMES = torch.ones(2, 3, 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_heads": 5}, "num_heads is 5, which does not divide d_model"),
        ({"num_kv_heads": 3}, "num_kv_heads is 3"),
        ({"d_ff": 0}, "d_ff must be an int from 1"),
        ({"d_model": 32.0}, "d_model must be an int"),
        ({"dropout": 1.5}, "dropout must be between"),
        ({"eos_id": 11}, "eos_id must be an int from 0 to 10"),
        ({"bos_id": 0}, "pad_id is 0, like bos_id"),
        ({"norm": "batch"}, "norm must be one of"),
        ({"norm_eps": 0}, "norm_eps must be positive"),
        ({"activation": "tanh"}, "activation must be one of"),
        ({"positions": "rotary", "d_model": 12}, "even head size"),
        ({"source_vocab_size": 5, "source_features": 5}, "not both"),
        ({"cross_attention_layers": [0, 0]}, "one entry for each"),
        ({"cross_attention_layers": [1]}, "cross_attention_layers must be an int from -1 to 0"),
        ({"cross_attention_layers": 1}, "one entry for each"),
        ({"dropout": "0.1"}, "dropout must be a number"),
        ({"pad_id": 7, "source_vocab_size": 5}, "source_vocab_size is only 5"),
        ({"num_encoder_layers": 0}, "num_encoder_layers must be an int from 1"),
    ],
)
def test_impossible_configs(options, message):
    with pytest.raises(ValueError, match=message):
        ff.Transformer(tiny_config(**options))


@pytest.mark.parametrize(
    ("variant", "inputs", "options", "message"),
    [
        ("post-norm", (IDS + 4, IDS), {}, "source has an id out of range"),
        ("post-norm", (IDS, -IDS), {}, "decoder_input has an id out of range"),
        ("post-norm", (IDS, IDS, IDS * 2), {}, "labels has an id out of range"),
        ("two-vocabularies", (IDS + 9, IDS + 9), {}, "decoder_input has an id out of range"),
        ("post-norm", (IDS.float(), IDS), {}, "source has dtype torch.float32"),
        ("post-norm", (IDS[0], IDS), {}, r"source has shape \[3\]"),
        ("post-norm", (IDS.tolist(), IDS), {}, "source must be a tensor"),
        ("post-norm", (IDS.to("meta"), IDS), {}, "source is on meta"),
        ("post-norm", (IDS, IDS[:1]), {}, "decoder_input has 1 sequences, but source has 2"),
        ("post-norm", (IDS, IDS, IDS[:, :2]), {}, r"labels has shape \[2, 2\]"),
        ("post-norm", (IDS, IDS, IDS + 1), {}, "where the input is padding"),
        ("post-norm", (IDS, IDS, IDS), {"reduction": "max"}, "reduction must be one of"),
        ("post-norm", (IDS, IDS), {"source_lengths": IDS[:, 0]}, "source_lengths is for padded frames"),
        ("post-norm", (PACKED._replace(max_length=1), PACKED), {}, "source.max_length is less than"),
        ("post-norm", (PACKED._replace(values=IDS[0, :2]), PACKED), {}, "source.offsets ends beyond"),
        ("post-norm", (PACKED, PACKED, PACKED._replace(offsets=torch.tensor([0, 1, 3]))), {}, "same lengths"),
        ("learned", (IDS.repeat(1, 20), IDS), {}, "source reaches length 60, but max_positions is 40"),
        ("frames", (FRAMES[..., :5], IDS), {}, r"expected \[B, L, 6\]"),
        ("frames", (FRAMES, IDS), {"source_lengths": torch.tensor([4, 1])}, "source_lengths must lie between"),
        ("predicted-length", (IDS, IDS.repeat(1, 3)), {}, "longer than max_output_length"),
        ("predicted-length", (IDS,), {"output_lengths": torch.tensor([1, -1])}, "must not be negative"),
    ],
)
def test_bad_calls(variant, inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(variant, device="cpu")(*inputs, **options)


@pytest.mark.parametrize(
    ("variant", "options", "message"),
    [
        ("post-norm", {"num_beams": 0}, "num_beams must be an int from 1"),
        ("post-norm", {"beams": 2}, r"generate\(\) got an unexpected keyword argument 'beams'"),
        ("post-norm", {"max_new_tokens": -1}, "max_new_tokens must be an int from 0"),
        ("post-norm", {"max_new_tokens": 10**30}, "max_new_tokens must be an int from 0 to 1048576"),
        ("post-norm", {"max_new_tokens": [1, 10**9]}, "max_new_tokens must be at most 1048576"),
        ("post-norm", {"min_new_tokens": 10**9}, "min_new_tokens must be an int from 0 to 1048576"),
        ("post-norm", {"num_beams": 100_000}, "num_beams must be an int from 1 to 1024"),
        ("predicted-length", {"length_factor": 1e9}, "length_factor must be positive and at most"),
        ("post-norm", {"max_new_tokens": 2.5}, "max_new_tokens has dtype"),
        ("post-norm", {"max_new_tokens": [1, 2, 3]}, "max_new_tokens has shape"),
        ("post-norm", {"max_new_tokens": 2, "min_new_tokens": 3}, "at least min_new_tokens"),
        ("post-norm", {"temperature": 0.5}, "pass do_sample=True"),
        ("post-norm", {"do_sample": True, "temperature": 0}, "temperature must be positive"),
        ("post-norm", {"do_sample": True, "top_p": 0}, "top_p must be above 0"),
        ("post-norm", {"do_sample": True, "num_beams": 2}, "needs num_beams=1"),
        ("learned", {"max_new_tokens": 41}, "would pass max_positions"),
        ("learned", {"min_new_tokens": 41}, "would pass max_positions"),
        ("post-norm", {"length_penalty": -60}, "length_penalty must be between"),
        ("post-norm", {"do_sample": True, "generator": 0}, "generator must be a torch.Generator"),
        ("predicted-length", {"length_factor": 0}, "length_factor must be positive"),
        ("fixed-length", {"length_factor": 2}, "length_factor needs"),
    ],
)
def test_bad_generation_options(variant, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(variant, device="cpu").generate(IDS, **options)


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("post-norm", {"output_length": "fixed"}),
        ("post-norm", {"max_output_length": 8}),
        ("encoder-only", {"cross_attention_layers": [0]}),
        ("decoder-only", {"cross_attention_layers": [0]}),
        ("decoder-only", {"source_features": 80}),
        ("decoder-only", {"source_vocab_size": 80}),
    ],
)
def test_a_field_that_the_model_would_ignore_is_refused_but_loads(variant, options, tmp_path):
    with pytest.raises(ValueError, match=f"config sets {min(options)}=.*only other models use"):
        build(variant, **options)
    model = build(variant)
    config, model.config = model.config, dataclasses.replace(model.config, **options)
    model.save_pretrained(tmp_path)
    assert type(model).from_pretrained(tmp_path).config == config


def test_the_step_refuses_what_it_cannot_serve():
    model = build()
    step = ff.GraphedStep(model, ff.optim.AdamW(model.parameters()), ff.Capacity(8, 2, 8))
    with pytest.raises(ValueError, match="needs tokens=9, but the capacity has tokens=8"):
        step(*packed_batch([4, 5], [1, 1]))
    with pytest.raises(ValueError, match="pass the labels"):
        step(*packed_batch([4], [1])[:2])
    with pytest.raises(TypeError, match=r"each an ff\.Packed"):
        step(*translation_batch([[3]], [[4]]))


def test_an_empty_prompt_is_refused():
    with pytest.raises(ValueError, match="a prompt is empty"):
        build("decoder-only", device="cpu").generate(IDS * torch.tensor([[1], [0]]))


def test_bad_packing():
    for lengths in ([2, 2], [1.5, 1], [-1, 2]):
        with pytest.raises(ValueError, match="counts that add up to at most the 3 rows"):
            ff.Packed.from_lengths(IDS[0], lengths)
    with pytest.raises(ValueError, match="needs sequences=2, but the capacity has sequences=1"):
        PACKED.fill(ff.Capacity(8, 1, 8))


@pytest.mark.parametrize("offsets", [[0, 3, 3], [0, 2, 4], [0, 2, 1], [1, 2, 3]])
def test_bad_offsets_are_caught_without_reading_them(offsets, monkeypatch):
    """As on a GPU, and in a compiled graph."""
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    model = build(device="cpu")
    model.encode(PACKED)
    with pytest.raises(RuntimeError, match=r"source\.offsets must rise from 0"):
        model.encode(PACKED._replace(offsets=torch.tensor(offsets, dtype=torch.int32)))
