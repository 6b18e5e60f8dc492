"""`fusedformer demo`"""

import random
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import Progress, TextColumn
from rich.table import Table

import fusedformer as ff
from fusedformer.cli import dates, race
from fusedformer.cli.check import check_kernels
from fusedformer.cli.machine import default_device
from fusedformer.ops.support.backends import use_kernels

_CONFIG = ff.TransformerConfig(dates.VOCAB_SIZE, 64, 4, 2, 2, 128, dropout=0.0, norm_first=True)
_BATCH_SIZE = 64


def demo(steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = 500) -> None:
    """Check the kernels, train a small model to rewrite dates, and time a step beside nn.Transformer."""
    console = Console(highlight=False, markup=False)
    device = default_device()
    backend = "kernels" if use_kernels("demo", torch.empty(0, device=device)) else "torch"
    where = f"{backend} backend on {device.type}"
    torch.manual_seed(0)

    console.rule("1. The kernels against the reference")
    if not check_kernels(console, [torch.bfloat16]):
        raise typer.Exit(1)
    console.rule(f"2. Training: written dates to ISO dates ({where})")
    model = _train(console, steps, device)
    console.rule(f"3. Held-out dates ({where})")
    _show_examples(console, model, device)
    console.rule(f"4. A training step beside nn.Transformer ({where})")
    _show_times(console, device)


def _train(console: Console, steps: int, device: torch.device) -> ff.Transformer:
    model = ff.Transformer(_CONFIG).to(device)
    generator = random.Random(0)
    optimizer = ff.optim.AdamW(model.parameters(), lr=5e-3, betas=(0.9, 0.98), max_grad_norm=1.0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 30, 1 - step / steps))
    with Progress(*Progress.get_default_columns(), TextColumn("loss {task.fields[loss]:.3f}"), console=console) as bar:
        task = bar.add_task("Training", total=steps, loss=0.0)
        for _ in range(steps):
            loss = model(*(ids.to(device) for ids in dates.batch(dates.examples(_BATCH_SIZE, generator))))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            bar.update(task, advance=1, loss=loss.item())
    return model


def _show_examples(console: Console, model: ff.Transformer, device: torch.device) -> None:
    pairs = dates.examples(200, random.Random(1), held_out=True)
    outputs = dates.decode(model.generate(dates.batch(pairs)[0].to(device), max_new_tokens=12))
    table = Table("Input", "Output", "", box=None)
    for (written, iso), output in zip(pairs[:5], outputs, strict=False):
        table.add_row(written, output, "right" if output == iso else f"wrong: {iso}")
    console.print(table)
    console.print(
        f"{sum(output == iso for (_, iso), output in zip(pairs, outputs, strict=True))} of {len(pairs)} right"
    )


def _show_times(console: Console, device: torch.device) -> None:
    times = race.time_steps(device)
    console.print(race.describe(device))
    table = Table("", "ms", box=None)
    for name, milliseconds in times.items():
        table.add_row(name, f"{milliseconds:.2f}")
    ours, *theirs = times.values()
    console.print(table, f"fusedformer is {min(theirs) / ours:.2f}x as fast as the best of them.")
    if device.type == "cpu":
        console.print("Some of that is oneDNN's matmul, not fusion.", end=" ")
    console.print("The benchmarks have compiled peers too, and larger sizes.")
