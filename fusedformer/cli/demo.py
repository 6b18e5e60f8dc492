"""`fusedformer demo`"""

import random
import statistics
import time
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import Progress, TextColumn
from rich.table import Table
from torch import nn

import fusedformer as ff
from fusedformer.cli import dates
from fusedformer.cli.check import check_kernels
from fusedformer.cli.machine import default_device
from fusedformer.ops.backends import use_kernels

_CONFIG = ff.TransformerConfig(dates.VOCAB_SIZE, 64, 4, 2, 2, 128, dropout=0.0, norm_first=True)
_BATCH_SIZE = 64
_TIMED_CONFIG = ff.TransformerConfig(8000, 128, 4, 4, 4, 256)


def demo(steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = 500) -> None:
    """Check the kernels, train a small model to rewrite dates, and time a step beside nn.Transformer."""
    console, device = Console(highlight=False, markup=False), default_device()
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
    _time_steps(console, device)


def _train(console: Console, steps: int, device: torch.device) -> ff.Transformer:
    model, generator = ff.Transformer(_CONFIG).to(device), random.Random(0)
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


def _time_steps(console: Console, device: torch.device) -> None:
    """Sentences of 14 to 16 tokens: as little padding as sorting by length leaves."""
    is_padding = torch.arange(16) >= torch.randint(14, 17, (3, 128, 1))[[0, 1, 1]]
    batch = torch.randint(3, _TIMED_CONFIG.vocab_size, (3, 128, 16)).masked_fill(is_padding, 0).to(device)
    models: dict[str, nn.Module] = {
        "fusedformer": ff.Transformer(_TIMED_CONFIG).to(device),
        "nn.Transformer": ff.reference.TorchTransformer(_TIMED_CONFIG).to(device),
    }
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(7):
        for name, model in models.items():
            start = time.perf_counter()
            model(*batch).backward()
            model.zero_grad()
            torch.get_device_module(device).synchronize()
            times[name].append(time.perf_counter() - start)
    ours, theirs = (1000 * statistics.median(samples[2:]) for samples in times.values())
    console.print("Forward and backward, fp32, eager: d_model 128, 4 + 4 layers, 8,000 classes, 128 sentences.")
    console.print(f"fusedformer {ours:.1f} ms, nn.Transformer {theirs:.1f} ms: {theirs / ours:.2f}x")
