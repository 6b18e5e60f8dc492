"""`fusedformer try`, on tiny models in folders."""

import gzip
import json
import sys
import threading
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from torch.cuda import CUDAGraph
from typer.testing import CliRunner

import fusedformer as ff
from fusedformer import timing
from fusedformer.cli import app
from fusedformer.cli.tryout.contest import COMPILED, STOCK, Side
from fusedformer.cli.tryout.findings import Findings
from fusedformer.cli.tryout.texts import read_texts
from fusedformer.cli.tryout.workload import Summary, Workload
from fusedformer.training import memory
from tests.helpers import graphs_captured

SIZES = {"vocab_size": 8, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 32}
MODELS = {
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)),
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=8, d_model=32, d_kv=16, d_ff=32, num_layers=1, decoder_start_token_id=0)
    ),
}
TEXTS = ["A dog, a cat.", 'He said "go"; she went.', "Zwölf 狗"]


@pytest.fixture
def run(tmp_path):
    """Runs the command on four lines of 2, 4, 6 and 12 tokens."""
    data = tmp_path / "text.en"
    data.write_text("".join("a b " * pairs + "\n" for pairs in (1, 2, 3, 6)))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "a": 1, "b": 2, "<mask>": 3}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<pad>", mask_token="<mask>")

    def run(model, *options, status=0, device="cpu"):
        folder = tmp_path / model
        if model in MODELS:
            MODELS[model]().save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        arguments = ["try", str(folder), f"--data={data}", "--seconds=0", f"--device={device}", *options]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        if status:
            assert result.stderr.count("error: ") == 1
            return result.stderr.splitlines()[-1]
        return json.loads(result.stdout) if "--json" in options else result.stdout

    return run


@pytest.mark.parametrize(
    ("model", "options", "task", "swaps"),
    [
        ("bert", [], "classification", ["unpad=True"]),
        ("bert", ["--task=masked-lm"], "masked-lm", ["fuse_loss=True", "unpad=True, fuse_loss=True"]),
        ("llama", ["--lora"], "causal-lm", ["fuse_loss=True", "unpad=True, fuse_loss=True"]),
        ("llama", ["--inference", "--dtype=bfloat16"], "causal-lm", ["unpad=True"]),
        ("t5", [], "seq2seq", ["fuse_loss=True", "unpad=True, fuse_loss=True"]),
    ],
    ids=str,
)
def test_each_swap_that_applies_is_checked_and_timed(model, options, task, swaps, run):
    found = run(model, "--json", *options)
    assert (found["task"], found["examples"], found["mean_length"], found["padding"]) == (task, 4, 6, 0.5)
    stock, *others = found["sides"]
    assert [side["name"] for side in others] == [f"ff.swap(model, {keywords})" for keywords in swaps]
    for side in others:
        assert side["agrees"], side
        assert side["speedup"] == stock["median_ms"] / side["median_ms"]


def test_a_faster_swap_gets_its_line_unless_its_gradients_are_wrong(run, monkeypatch):
    def times(steps, *_, **__):
        return {name: timing.Timing([90, 100, 110] if name == STOCK else [50] * 3) for name in steps}

    def wrong_swap(model, **options):
        model.classifier.register_forward_hook(lambda module, inputs, out: 2 * out - out.detach())

    monkeypatch.setattr(timing, "time_in_turns", times)
    said = " ".join(run("bert", "--max-length=6").split())
    assert "batches of 4 are 25% padding" in said
    assert "stock 100.0 10% 1.00x ff.swap(model, unpad=True) 50.0 0% 2.00x agree" in said
    assert said.endswith("import fusedformer as ff ff.swap(model, unpad=True)")

    monkeypatch.setattr(ff, "swap", wrong_swap)
    said = run("bert")
    assert "DIFFER: loss 0e+00, gradients 1e+00" in said
    assert "Do not swap" in said


def test_one_batch_stands_for_the_mean_in_padded_and_in_real_tokens():
    sizes = [(2, 2), (3, 3), (4, 1), (8, 8), (8, 4), (8, 1), (23, 9)]  # (padded, real), with means of 8 and 4
    masks = [(torch.arange(padded) < real)[None] for padded, real in sizes]
    batches = [{"input_ids": mask.long(), "attention_mask": mask} for mask in masks]
    summary = Summary._make([None] * len(Summary._fields))._replace(dtype="float32", inference=True)
    (batch,) = Workload(torch.nn.Linear(1, 1), batches, torch.device("cpu"), summary).typical_batches(1)
    assert batch["attention_mask"].equal(masks[4])


def test_a_swap_has_settled_before_it_is_timed_however_little_time_there_is(run, monkeypatch):
    time_in_turns = timing.time_in_turns
    threads = mock.Mock(side_effect=threading.Thread)  # every observation and comparison runs in one of its own

    def counting_threads(*arguments, **options):
        assert threads.called
        threads.reset_mock()
        timings = time_in_turns(*arguments, **options)
        assert not threads.called
        return timings

    monkeypatch.setattr(threading, "Thread", threads)
    monkeypatch.setattr(timing, "time_in_turns", counting_threads)
    run("bert")


@pytest.mark.parametrize(
    ("times", "spread", "chosen", "verdict"),
    [
        ({"simple": 120, "more": 110}, 0, None, "Do not swap: at best it is 0.91x as fast as stock."),
        ({"simple": 97}, 0, None, "within the noise"),
        ({"simple": 85}, 0.3, None, "within the noise"),
        ({"simple": 51, "more": 50}, 0, "simple", "1.96x as fast as stock"),
        ({"simple": 80, "more": 50}, 0, "more", "2.00x as fast as stock"),
        ({"simple": 80, COMPILED: 40}, 0, None, "0.50x as fast as torch.compile"),
    ],
)
def test_the_advice(times, spread, chosen, verdict):
    sides = [
        Side(name, is_swap=name not in (STOCK, COMPILED), agrees=True, median_ms=milliseconds, spread=spread)
        for name, milliseconds in ({STOCK: 100} | times).items()
    ]
    best, said = Findings(None, sides).advice()
    assert (best and best.name) == chosen
    assert verdict in said


def test_a_models_own_code_runs_only_when_asked(run, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = tmp_path / "remote"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (folder / "own.py").write_text("raise ValueError('its code ran')")
    assert "then pass --trust-remote-code" in run("remote", status=1)
    assert "its code ran" in run("remote", "--trust-remote-code", status=1)


def test_what_is_missing_is_named_in_one_line(run, tmp_path):
    assert "absent is no folder" in run("absent", status=1)
    MODELS["bert"]().save_pretrained(tmp_path / "bare")
    assert "bare has no tokenizer" in run("bare", status=1)
    assert "takes at most 512 tokens" in run("bert", "--max-length=513", status=1)
    (tmp_path / "text.en").write_text("\n \n")
    assert "text.en is empty" in run("bert", status=1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux grants memory that it lacks")
def test_too_little_memory_is_named_before_the_system_kills_the_process(run, monkeypatch):
    monkeypatch.setattr(memory, "_free_bytes", lambda: 2**30)
    monkeypatch.setattr(Workload, "results", lambda *_: torch.empty(2**31, dtype=torch.uint8))
    assert "out of memory. Lower --batch-size" in run("bert", status=1)
    assert torch.empty(2**31, dtype=torch.uint8).numel()


@pytest.mark.slow
def test_a_compiled_peer(run):
    assert run("bert", "--json", "--compile", "--inference")["sides"][-1]["speedup"] > 0


@pytest.mark.slow
@pytest.mark.gpu
def test_on_a_gpu_graphs_compete_and_memory_is_measured(run, monkeypatch):
    time_in_turns = timing.time_in_turns

    def replays_only(*arguments, **options):
        replay = mock.patch.object(CUDAGraph, "replay", autospec=True, side_effect=CUDAGraph.replay)
        with graphs_captured() as captures, replay as replays:
            timings = time_in_turns(*arguments, **options)
        assert replays.called
        assert not captures
        return timings

    monkeypatch.setattr(timing, "time_in_turns", replays_only)
    found = run("bert", "--json", device="cuda")
    assert found["dtype"] == "bfloat16"
    assert found["sides"][-1]["name"] == "ff.swap(model, unpad=True, cuda_graph=True)"
    assert all(side["peak_bytes"] and not side["failure"] for side in found["sides"]), found
    for side in found["sides"][1:]:
        assert side["agrees"], side
        assert side["errors"]["gradients"] > 0, "stock code was compared with itself"


COMMAS = 'id,text\n1,"A dog, a cat."\n2,"He said ""go""; she went."\n3,\n4,Zwölf 狗\n'
JSON_LINES = "\n".join(json.dumps(record) for record in [{"id": 0}, {"text": None}, *({"text": x} for x in TEXTS)])


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("val.en", "\n\n".join(TEXTS), None),
        ("no suffix", "\ufeff" + "\r\n".join(TEXTS), None),
        ("a.jsonl", JSON_LINES, None),
        ("a.jsonl.gz", JSON_LINES.replace("text", "body") + "\n\n", "body"),
        ("a.csv", COMMAS, None),
        ("a.csv", COMMAS.replace("\n", "\r"), None),
        ("A.CSV", "\ufeffMy captions\r\n\r\n" + COMMAS.replace("text", " Text ").replace("\n", "\r\n"), "text"),
        ("a.csv", 'text;id\nA dog, a cat.;1\n"He said ""go""; she went.";2\n;\nZwölf 狗;3\n', None),
        ("a.csv", "text\n" + "\n".join(TEXTS), None),
        ("a.tsv", "id\tbody\n" + "\n".join(f"1\t{text}" for text in TEXTS), "body"),
    ],
)
def test_files_as_people_save_them(name, content, column, tmp_path):
    (tmp_path / name).write_bytes(gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())
    assert read_texts(tmp_path / name, column) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "column", "problem"),
    [
        ("a.csv", COMMAS, "body", "no column 'body', only 'id', 'text'"),
        ("a.jsonl", JSON_LINES, "body", "no column 'body', only 'id', 'text'"),
        ("a.csv", "id,text\n1,A dog, a cat.\n", None, "line 2 has 3 cells, but the header has 2"),
        ("a.csv", 'id,text\n1,"A dog\n2,A cat\n', None, "a quote is out of place"),
        ("a.csv", "id,text\n", None, "is empty"),
        ("a.csv", "", None, "is empty"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', None, "line 2 is not one whole JSON object"),
        ("a.jsonl", '{"text": ["a"]}', None, "'text' holds a list, not text"),
        ("a.txt", "a", "text", "--column needs a .jsonl"),
    ],
)
def test_what_is_wrong_with_a_file_is_named(name, content, column, problem, tmp_path):
    (tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.raises(ValueError, match=problem):
        read_texts(tmp_path / name, column)
