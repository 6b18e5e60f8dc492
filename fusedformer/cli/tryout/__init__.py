"""`fusedformer try`: what the swap gains on this model, this text and this machine.

`texts.py` reads the user's file, `workload.py` makes a model and batches of it, `contest.py` checks and times the
sides, and `findings.py` says what follows.
"""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from fusedformer.cli.tryout.contest import run_contest
from fusedformer.cli.tryout.findings import Findings
from fusedformer.cli.tryout.texts import read_texts
from fusedformer.cli.tryout.workload import Task, load_workload
from fusedformer.training.devices import choose_device
from fusedformer.training.display import Display
from fusedformer.training.memory import explaining_memory, within_free_memory


def try_swap(
    model: Annotated[str, Argument(help="A name on the Hugging Face Hub, or a folder.")],
    data: Annotated[Path, Option(help="UTF-8 text, one example a line; or .jsonl or .csv. It may be gzipped.")],
    column: Annotated[str | None, Option(help="The text's column in JSON Lines or CSV.", show_default="text")] = None,
    batch_size: Annotated[int, Option(min=1, help="Examples in a step.")] = 8,
    max_length: Annotated[
        int | None, Option(min=2, help="Cut examples to this many tokens.", show_default="512, or the model's limit")
    ] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        Option(help="Of the matmuls.", show_default="16 bits on a GPU, float32 on a CPU"),
    ] = None,
    task: Annotated[
        Task | None, Option(help="The head and the loss.", show_default="classification, unless the model generates")
    ] = None,
    lora: Annotated[bool, Option("--lora", help="Train rank-16 LoRA adapters on every linear layer.")] = False,
    inference: Annotated[bool, Option("--inference", help="Time forward passes, not training steps.")] = False,
    compiled: Annotated[bool, Option("--compile", help="Also time torch.compile. That takes minutes.")] = False,
    seconds: Annotated[float, Option(min=0, help="About how long to measure, compiling apart.")] = 45,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N.", show_default="a GPU, if there is one")] = None,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run the model's own code.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Time fine-tuning your model on your text, stock against swapped, and say whether to swap."""
    chosen_device = choose_device(device)
    texts = read_texts(data, column)
    display = Display()
    advice = "Lower --batch-size or --max-length, or use --lora or --dtype bfloat16"
    with explaining_memory(advice), within_free_memory(chosen_device):
        display.say(f"Loading {model}")
        workload = load_workload(
            model,
            texts,
            chosen_device,
            task=task,
            dtype=dtype,
            batch_size=batch_size,
            max_length=max_length,
            lora=lora,
            inference=inference,
            trust_remote_code=trust_remote_code,
        )
        with display:
            findings = Findings(workload.summary, run_contest(workload, compiled, seconds, display))
    typer.echo(json.dumps(findings.as_json(), indent=2, allow_nan=False) if as_json else findings)
