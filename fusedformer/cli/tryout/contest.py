"""Stock against each swap that applies: first their results, then their times."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import fusedformer as ff
from fusedformer import timing
from fusedformer.cli.tryout.workload import Batch, Workload
from fusedformer.training.display import Display
from fusedformer.training.memory import is_out_of_memory

STOCK = "stock"
COMPILED = "torch.compile(model)"

# On the relative error of the logits, or of all gradients as one vector: a deep model's rounding, with room to spare.
# A loss is a mean, and gets a quarter.
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.2}
_MOST_TIMED_BATCHES = 16
_WANTED_ROUNDS = 5
_CALLS_UNTIL_SETTLED = 2
_CALLS_UNTIL_REPLAYED = 4  # of one batch on a GPU, as launches or as a CUDA graph


@dataclasses.dataclass
class Side:
    """One way to run the model, and what was measured of it. Times are of one step."""

    name: str  # for a swap, the line of code
    is_swap: bool = False
    report: str | None = None  # the swap's
    failure: str | None = None
    errors: dict[str, float] = dataclasses.field(default_factory=dict)  # relative to stock's results
    agrees: bool | None = None
    median_ms: float | None = None
    spread: float | None = None
    gpu_busy_ms: float | None = None
    peak_bytes: int | None = None


def run_contest(workload: Workload, compiled: bool, seconds: float, display: Display) -> list[Side]:
    """Returns the sides, stock first. It takes about `seconds`, or a few steps a side if those take longer."""
    contest = _Contest(workload, display)
    for options in _swap_options(workload):
        contest.add_swap(options)
    seconds_per_step = contest.compare_results()
    if compiled:
        contest.add_compiled()
    contest.time(seconds, seconds_per_step)
    return contest.sides


def _swap_options(workload: Workload) -> Iterator[dict[str, bool]]:
    """Yields the keywords of each swap that can change something on this device, the simplest first."""
    summary = workload.summary
    on_gpu = workload.device.type == "cuda"
    loss = {} if summary.inference or summary.task == "classification" else {"fuse_loss": True}
    if on_gpu or loss:
        yield loss
    yield {"unpad": True, **loss}
    if on_gpu:
        yield {"unpad": True, **loss, "cuda_graph": True}


class _Contest:
    def __init__(self, workload: Workload, display: Display) -> None:
        self._workload = workload
        self._display = display
        self._on_gpu = workload.device.type == "cuda"
        self.sides = [Side(STOCK)]
        self._models = {STOCK: workload.model}

    def add_swap(self, options: dict[str, bool]) -> None:
        arguments = ", ".join(["model", *(f"{name}=True" for name in options)])
        side = Side(f"ff.swap({arguments})", is_swap=True)
        self.sides.append(side)
        with self._excusing(side):
            model = self._workload.copy_model()
            side.report = str(ff.swap(model, **options))
            self._models[side.name] = model

    def add_compiled(self) -> None:
        self.sides.append(Side(COMPILED))
        self._models[COMPILED] = torch.compile(self._workload.copy_model())  # type: ignore[assignment]

    def compare_results(self) -> float:
        """Returns a guess at a step's seconds, which is the time that stock took here."""
        (batch,) = self._workload.typical_batches(1)
        self._display.say("Comparing results")
        start = time.perf_counter()
        expected = self._results(self._workload.model, batch)
        seconds = time.perf_counter() - start
        if not all(result.isfinite().all() for result in expected.values()):
            raise ValueError(f"the stock model's results are not finite in {self._workload.summary.dtype}")
        for side in self._running()[1:]:
            with self._excusing(side):
                results = self._results(self._models[side.name], batch)
                side.errors = {name: _relative_error(results[name], expected[name]) for name in expected}
                tolerance = _TOLERANCES[self._workload.dtype]
                side.agrees = max(side.errors.values()) <= tolerance and side.errors.get("loss", 0) <= tolerance / 4
        return 0.0 if self._on_gpu else seconds  # a GPU's first step is mostly its start-up

    def _results(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """Returns, on a GPU, those of a replay, since that is what users get."""
        for _ in range(_CALLS_UNTIL_REPLAYED if self._on_gpu else 1):
            results = self._workload.results(model, batch)
        return results

    def time(self, seconds: float, seconds_per_step: float) -> None:
        """Every side runs the same batches. A slow model gets fewer of them, and then fewer rounds."""
        steps_per_side = seconds / max(seconds_per_step, 1e-3) / len(self._running())
        count = min(max(int(steps_per_side / (_WANTED_ROUNDS + 1)), 1), _MOST_TIMED_BATCHES)
        batches = self._workload.typical_batches(count)
        is_slow = steps_per_side < 3  # comparing the results was stock's warm-up

        def run(name: str) -> None:
            for batch in batches:
                self._workload.step(self._models[name], batch)

        steps = {side.name: functools.partial(run, side.name) for side in self._running()}
        self._display.say("Warming up")
        for side in self._running():
            with self._excusing(side):
                if self._on_gpu:
                    self._warm_up_on_gpu(side, steps[side.name])
                elif side.name == COMPILED:
                    steps[side.name]()
                elif side.is_swap:  # it observes the model anew in training mode, and checks what it finds
                    for _ in range(_CALLS_UNTIL_SETTLED):
                        self._workload.step(self._models[side.name], batches[-1])

        self._display.say(f"Timing {len(self._running())} sides in turns, on {len(batches)} of the batches")
        timings = timing.time_in_turns(
            {side.name: steps[side.name] for side in self._running()},
            self._workload.device,
            warm_up=0 if is_slow else 1,
            seconds=seconds * _WANTED_ROUNDS / (_WANTED_ROUNDS + 1),
            min_rounds=1 if is_slow else 2,
            progress=lambda fraction_done: self._display.show(fraction_done, "of the rounds"),
        )
        for side in self._running():
            measured = timings[side.name]
            side.median_ms = measured.median_ms / len(batches)
            side.spread = measured.spread if len(measured.samples_ms) > 1 else None
            # This comes last, since a profiler that has run can slow later launches.
            busy_ms = timing.gpu_busy_ms(steps[side.name], self._workload.device)
            side.gpu_busy_ms = busy_ms and busy_ms / len(batches)

    def _warm_up_on_gpu(self, side: Side, run: timing.Step) -> None:
        """Also measures memory: what all sides share, what this one keeps (its graphs), and what a step adds."""
        device = self._workload.device
        reserved_before = _reserved_bytes(device)
        for _ in range(_CALLS_UNTIL_REPLAYED):
            run()
        # What stock keeps, such as cuBLAS's workspace, serves all sides.
        kept = 0 if side.name == STOCK else max(_reserved_bytes(device) - reserved_before, 0)
        shared = _training_state_bytes(self._workload.model, self._workload.summary.inference)
        side.peak_bytes = shared + kept + timing.peak_memory(run, device)

    def _running(self) -> list[Side]:
        return [side for side in self.sides if side.failure is None]

    @contextlib.contextmanager
    def _excusing(self, side: Side) -> Iterator[None]:
        """A side that fails is a finding. Without stock there is nothing to compare with."""
        try:
            yield
        except Exception as error:
            if side.name == STOCK:
                raise
            first_line = str(error).strip().partition("\n")[0]
            side.failure = "out of memory" if is_out_of_memory(error) else first_line or type(error).__name__
            self._models.pop(side.name, None)
            self._workload.model.zero_grad()


def _reserved_bytes(device: torch.device) -> int:
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


def _training_state_bytes(model: nn.Module, inference: bool) -> int:
    """Returns the size of the weights, and of AdamW's two moments of those that are trained."""
    return sum(weight.nbytes * (3 if weight.requires_grad and not inference else 1) for weight in model.parameters())


def _relative_error(result: Tensor, expected: Tensor) -> float:
    """Returns the norm of the difference over that of `expected`; 1 for NaN, which JSON cannot hold."""
    return float(((result - expected).norm() / expected.norm().clamp(min=1e-30)).nan_to_num(1.0, 1.0))
