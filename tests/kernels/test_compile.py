"""The launchers, unchanged, compile for GPUs that are absent. The machine code is then read, and never run."""

import ast
import functools
import importlib
import pkgutil
import random
import re
from unittest import mock

import pytest
import torch
import triton

import fusedformer as ff
from fusedformer import kernels
from fusedformer.kernels.attn.tiling import tile_for
from fusedformer.kernels.launching import tiles
from fusedformer.ops import rotary
from fusedformer.ops.next_token import beam_search_step, greedy_step
from fusedformer.transformer.generation.state import Sizes, State
from tests.helpers import names, randn
from tests.ops.inputs import (
    attention_inputs,
    decode_inputs,
    embed_inputs,
    ffn_inputs,
    norm_inputs,
    offsets_of,
    random_mask,
    rope_inputs,
    varlen_inputs,
    with_rms_norms,
)

BF16 = torch.bfloat16


def train(op, inputs, **options):
    out = op(**inputs, **options)
    outputs = out if isinstance(out, tuple) else [out]
    torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])


def norm(width=512, dtype=BF16):
    train(ff.add_layer_norm, norm_inputs(64, width, dtype, device="cpu"), dropout_p=0.1, return_sum=True)


def ffn(activation="gelu", gated=False, dtype=BF16, rows=1024, width=512):
    train(ff.feed_forward, ffn_inputs(rows, width, 256, dtype, gated, "cpu"), activation=activation, dropout_p=0.1)


def attention(size=64, dtype=BF16, length=256, **options):
    train(ff.attention, attention_inputs(length, length, dtype, 2, (2, 2), (size, size), "cpu"), **options)


def biased_attention(size=64, dtype=BF16, length=256, **options):
    bias = randn(2, length, length, dtype=dtype, device="cpu")
    key_mask = random_mask(2, length, device="cpu")
    attention(size, dtype, length, bias=bias, key_mask=key_mask, dropout_p=0.1, **options)


def attention_with_everything(size=64, dtype=BF16, length=256):
    mask = random_mask(length, length, device="cpu")
    biased_attention(size, dtype, length, mask=mask, window=(1, 1), softcap=30.0, return_lse=True)


def varlen(size=64, dtype=BF16, lengths=(20, 50), **options):
    train(ff.varlen_attention, varlen_inputs(lengths, None, dtype, (2, 2), (size, size), device="cpu"), **options)


def decode(size=64, dtype=BF16):
    ff.decode_attention(**decode_inputs([5, 9], 1024, 1, dtype, (8, 2), (size, size), beams=True, device="cpu"))


def rope(size=128, pairs=64, dtype=BF16, length=64, norms="qk", **options):
    train(with_rms_norms(ff.rope, **options), rope_inputs(length, dtype, size, pairs, norms=norms, device="cpu"))


def stacked_rope(normed):
    inputs = rope_inputs(9, BF16, 64, 32, "packed", heads=(8, 1), device="cpu")
    norm = None
    if normed:
        norm = ff.Norm(torch.ones(64), rms=True)
    *weights, options = rotary.kernel_arguments(norm, norm, interleaved=False)
    rotary.rope_forward_stacked(
        inputs["q"].detach(), 2, rotary.RopeTables(inputs["cos"], inputs["sin"], *weights), options
    )


def embed(width=512, tokens=40):
    inputs = embed_inputs((tokens,), torch.float32, width, "cpu") | {"cu_seqlens": offsets_of([tokens], "cpu")}
    train(ff.embed, inputs, dropout_p=0.1, out_dtype=BF16)


def attention_with_learned_terms():
    bias = randn(256, dtype=BF16, device="cpu")
    sinks = randn(2, dtype=BF16, device="cpu")
    attention(bias=bias, sinks=sinks, key_mask=random_mask(2, 256, device="cpu"), dropout_p=0.1)


def search():
    config = ff.TransformerConfig(1000)
    logits = torch.zeros(2, 4, 1000, dtype=BF16)
    greedy, beams = (State.empty(Sizes(2, width, 32, 8), config, 1, logits, False) for width in (1, 4))
    banned = torch.zeros(1000, dtype=torch.bool)
    greedy_step(logits[:, 0], banned, greedy.search, 2)
    beam_search_step(logits, banned, beams.search, beams.beams, 2, 1.0)


def cast():
    with torch.autocast("cpu", BF16), torch.no_grad():
        ff.feed_forward_block(torch.zeros(4, 64), torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))


def every_kernel():
    """The package's jit functions that no other one calls."""
    modules = [importlib.import_module(x.name) for x in pkgutil.walk_packages(kernels.__path__, "fusedformer.kernels.")]
    functions = [x for module in modules for x in vars(module).values() if isinstance(x, triton.JITFunction)]
    called = {node.id for function in functions for node in ast.walk(function.parse()) if isinstance(node, ast.Name)}
    return {function.__name__ for function in functions} - called


def compiled(arch, *calls):
    with ff.testing.compile_for(arch) as launches:
        for call in calls:
            call()
    assert launches
    for launch in launches:
        assert not launch.stages_dropped, f"the shipped tile of {launch.name} does not fit {arch}"
        if arch.startswith("sm_"):
            assert_the_launcher_and_the_kernel_agree_on_arguments(launch)
            assert not launch.miscompiles, launch.name
    return launches


def assert_the_launcher_and_the_kernel_agree_on_arguments(launch):
    """Triton's launcher flattens the tuples and drops constants, then adds two scratch pointers."""

    def flattened(types):
        return [leaf for kind in types for leaf in (flattened(kind) if isinstance(kind, tuple) else [kind])]

    passed = [kind for kind in flattened(launch.kernel.src.signature.values()) if kind != "constexpr"]
    entry = re.search(r"\.entry \w+\((.*?)\)", launch.kernel.asm["ptx"], re.DOTALL)[1]
    bits = ["64" if kind.startswith("*") else kind[-2:] for kind in passed]
    assert re.findall(r"\.param \.[a-z](\d+)", entry) == [*bits, "64", "64"]


def case(call, *args, slow=True, **options):
    label = "-".join(map(str, [call.__name__, *args, *(f"{name}={value}" for name, value in options.items())]))
    return pytest.param(functools.partial(call, *args, **options), id=label, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    "call",
    [
        case(norm, slow=False),
        case(norm, 1000),
        case(norm, 4096),
        case(norm, 8192),
        case(norm, 12_288),
        case(ffn, slow=False),
        case(ffn, "relu", width=1000),
        case(ffn, "silu", gated=True),
        case(ffn, "gelu_tanh"),
        case(ffn, rows=64),
        case(attention, causal=True, slow=False),
        case(attention, 128),
        case(attention, 256),
        case(attention, dropout_p=0.1),
        case(attention, 128, causal=True, dropout_p=0.1),
        case(biased_attention),
        case(biased_attention, 128),
        case(varlen, slow=False),
        case(varlen, lengths=(20, 500), causal=True, dropout_p=0.1),
        case(varlen, 128),
        case(varlen, 256),
        case(decode, slow=False),
        case(decode, 128),
        case(rope),
        case(rope, interleaved=True),
        case(rope, 80, 16, norms=""),
        case(stacked_rope, False),
        case(stacked_rope, True),
        case(embed),
    ],
)
def test_16_bit_defaults_on_sm_90_are_vectorised_unspilled_and_overlap_their_matmuls(call):
    for launch in compiled("sm_90", call):
        assert launch.spilled_bytes == 0, launch.name
        assert launch.count(r"LDG(STS)?\.E\S*\.128") or launch.name == "embed_sort", launch.name
        if re.fullmatch("ffn_.*|attention_(forward|backward_.*)", launch.name) and call.args[:1] != (256,):
            assert launch.count("HGMMA"), launch.name
            assert not launch.serialised, launch.name


@pytest.mark.parametrize(
    "call", [case(varlen, lengths=(20, 32), slow=False), case(varlen, lengths=(20, 32), causal=True, dropout_p=0.1)]
)
def test_eight_programs_for_lengths_up_to_32_fit_an_sm_of_sm_90(call):
    for launch in compiled("sm_90", call):
        assert 8 * launch.kernel.metadata.num_warps * 32 * launch.registers <= 2**16, launch.name
        assert 8 * (launch.shared_memory + 1024) <= 228 * 1024, launch.name
        assert not any("HMMA" in name for loop in launch.inner_loops for name in loop), launch.name


@pytest.mark.slow
@pytest.mark.parametrize("length", [27, 250])
def test_a_bias_of_any_length_is_loaded_in_vectors(length):
    inputs = attention_inputs(length, length, BF16, sizes=(64, 64), device="cpu")
    (launch,) = compiled("sm_90", lambda: ff.attention(**inputs, bias=randn(length, length, dtype=BF16, device="cpu")))
    assert not launch.count(r"LDG\.E\.U16")


@pytest.mark.slow
@pytest.mark.parametrize("arch", ff.testing.GPUS)
def test_every_kernel_compiles(arch):
    launches = compiled(arch, norm, ffn, attention_with_learned_terms, varlen, decode, rope, embed, search, cast)
    assert set(names(launches)) == every_kernel()


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [(20, 50), (20,) * 500 + (200,)], ids=["few sentences", "many and a long one"])
def test_the_kernels_of_a_models_step_are_sound_on_sm_90(lengths):
    """The blocks pass them other strides and options than the single ops do."""
    config = ff.TransformerConfig(64, 512, 8, 1, 0, 256, attention_dropout=0.1, activation_dropout=0.1)
    source = ff.Packed.from_lengths(torch.full((sum(lengths),), 3), lengths)

    def step():
        with torch.autocast("cpu", BF16):
            train(ff.EncoderOnlyTransformer(config).encode, {"source": source})

    assert any(launch.count("HGMMA") for launch in compiled("sm_90", step))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "dtype"), [("sm_86", torch.float32), ("sm_120", torch.float16), ("gfx942", torch.float32)], ids=str
)
def test_the_widest_head_fits_the_smallest_shared_memory(arch, dtype):
    compiled(arch, *(functools.partial(call, 256, dtype) for call in (attention, varlen, decode)))


@pytest.mark.slow
def test_fp32_heads_of_256_fit_a_consumer_card_on_every_route():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with_one_long = functools.partial(varlen, 256, torch.float32, (*[20] * 20, 200))
    short_with_dropout = functools.partial(attention, 256, torch.float32, 32, dropout_p=0.1)
    compiled("sm_89", with_one_long, short_with_dropout)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_100", "gfx942"])
def test_the_largest_tiles_fit(arch):
    compiled(arch, functools.partial(attention, 128))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_100"])
def test_the_widest_plain_tile_fits(arch):
    inputs = attention_inputs(256, 256, BF16, sizes=(256, 256), device="cpu")
    compiled(arch, lambda: ff.attention(**inputs))


@pytest.mark.parametrize(
    "call",
    [
        case(attention_with_everything, length=1),
        case(attention_with_everything, 1, torch.float16, length=65),
        case(norm, 1, torch.float32, slow=False),
        case(rope, 2, 1, length=1),
        case(embed, 1, 1),
        case(ffn, "relu", True, torch.float32, rows=1, width=1, slow=False),
    ],
)
def test_arguments_equal_to_one_which_triton_makes_constants(call):
    compiled("sm_80", call)


@pytest.mark.parametrize(("precision", "on_tensor_cores"), [("ieee", False), ("tf32", True)])
def test_fp32_matmuls_follow_the_tf32_setting(precision, on_tensor_cores):
    torch.backends.cuda.matmul.fp32_precision = precision
    inputs = attention_inputs(8, 8, device="cpu")
    (launch,) = compiled("sm_80", lambda: ff.attention(**inputs))
    assert bool(launch.count("HMMA")) == on_tensor_cores


def test_dropout_costs_the_forward_loop_at_most_two_and_a_half_times_the_instructions():
    def instructions_per_score(rate):
        inputs = attention_inputs(256, 256, BF16, 2, (2, 2), (64, 64), "cpu")
        (launch,) = compiled("sm_90", lambda: ff.attention(**inputs, dropout_p=rate))
        tile = tile_for("attention_forward", ff.testing.GPUS["sm_90"], 2, 64, {"dropout_p"} if rate else set())
        unmasked_loop = min((loop for loop in launch.inner_loops if any("HGMMA" in name for name in loop)), key=len)
        return len(unmasked_loop) / (tile.rows * tile.cols / (32 * tile.warps))

    assert 1 < instructions_per_score(0.1) / instructions_per_score(0.0) <= 2.5


def test_a_pipeline_too_deep_for_the_card_steps_down():
    inputs = ffn_inputs(1024, 1024, 128, BF16, device="cpu")
    with tiles.override(ffn_forward=tiles.Tile(64, 64, 4, stages=5, block_k=128)):
        with ff.testing.compile_for("sm_86") as launches:
            ff.feed_forward(**inputs)
        assert [(launch.kernel.metadata.num_stages, launch.stages_dropped) for launch in launches] == [(4, 1)]
        with pytest.raises(AssertionError, match="does not fit sm_86"):
            compiled("sm_86", lambda: ff.feed_forward(**inputs))


def random_batches():
    def length():
        return int(2 ** generator.uniform(0, 9))

    def lengths(count, longest):
        return [generator.randint(0, longest) for _ in range(count)]

    def padded(biased):
        batch = generator.randint(1, 4)
        queries = length()
        keys = length()
        inputs = attention_inputs(queries, keys, BF16, batch, (2, 2), (64, 64), "cpu")
        inputs["key_mask"] = random_mask(batch, keys, device="cpu")
        inputs["bias"] = randn(2, queries, keys, dtype=BF16, device="cpu") if biased else None
        train(ff.attention, inputs, causal="bottom_right", dropout_p=0.1)

    def packed():
        count = generator.randint(1, 20)
        longest = length()
        inputs = varlen_inputs(lengths(count, longest), lengths(count, longest), BF16, (2, 2), (64, 64), device="cpu")
        train(ff.varlen_attention, inputs, dropout_p=0.1)

    def cached():
        capacity = 4 * length()
        used = lengths(generator.randint(1, 4), capacity)
        ff.decode_attention(**decode_inputs(used, capacity, generator.randint(1, 3), BF16, beams=True, device="cpu"))

    generator = random.Random(0)
    return {
        "padded": functools.partial(padded, False),
        "biased": functools.partial(padded, True),
        "packed": packed,
        "cached": cached,
        "norm": lambda: train(ff.add_layer_norm, norm_inputs(length(), 64, BF16, device="cpu")),
        "rope": lambda: rope(16, 8, length=length()),
        "embed": lambda: train(ff.embed, embed_inputs((length(), generator.randint(1, 40)), BF16, device="cpu")),
        "ffn": lambda: train(ff.feed_forward, ffn_inputs(4 * length(), 16, 16, BF16, device="cpu")),
    }


@pytest.mark.parametrize("op", random_batches())
def test_200_random_batches_cause_at_most_12_compilations(op):
    """Triton's own cache key decides what counts as new; only the compiler behind it is left out."""
    keys = set()
    call = random_batches()[op]

    def note(kernel, key, *rest):
        keys.add((kernel.__name__, key))
        return mock.Mock(metadata=mock.Mock(shared=0, tmem_size=0))

    with ff.testing.compile_for("sm_89"), mock.patch.object(triton.JITFunction, "_do_compile", note):
        for _ in range(200):
            call()
    assert 1 < len(keys) <= 12
