"""A model, batches of the user's text, and a step, as transformers' `Trainer` would make them."""

import contextlib
import copy
import itertools
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.adapters.gating import comparing
from fusedformer.training.devices import is_fast_at_bf16

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

Task = Literal["classification", "causal-lm", "masked-lm", "seq2seq"]
Batch = dict[str, Tensor]

_AUTO_CLASSES = {
    "classification": "AutoModelForSequenceClassification",
    "causal-lm": "AutoModelForCausalLM",
    "masked-lm": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
}
_DEFAULT_MAX_LENGTH = 512
_MOST_BATCHES = 128
_FP16_LOSS_SCALE = 256.0


class Summary(NamedTuple):
    """What is timed."""

    model: str
    task: Task
    lora: bool
    inference: bool
    dtype: str
    device: str
    examples: int
    batch_size: int
    max_length: int
    mean_length: float  # tokens in an example
    padding: float  # its share of the batches


class Workload:
    def __init__(self, model: nn.Module, batches: list[Batch], device: torch.device, summary: Summary) -> None:
        self.model = model
        self.device = device
        self.summary = summary
        self.dtype: torch.dtype = getattr(torch, summary.dtype)
        self._batches = sorted(batches, key=lambda batch: batch["input_ids"].numel())
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # At a rate of 0 a step does all of its work, and every side sees the same weights.
        self._optimizer = torch.optim.AdamW(self._trained, lr=0.0, fused=True)
        self._scaler = torch.amp.GradScaler(device.type, _FP16_LOSS_SCALE, enabled=self.dtype == torch.float16)
        if not summary.inference:  # the first step allocates the moments, which no side should pay for
            for weight in self._trained:
                weight.grad = torch.zeros_like(weight)
            self._optimizer.step()
            self._optimizer.zero_grad()

    def copy_model(self) -> nn.Module:
        """Returns new modules around the same weights, so that a side takes no memory."""
        return copy.deepcopy(self.model, {id(weight): weight for weight in self.model.parameters()})

    def typical_batches(self, count: int) -> list[Batch]:
        """Returns at most `count` batches on the device, whose sizes are spread as those of all are."""
        count = min(count, len(self._batches))
        bounds = [len(self._batches) * index // count for index in range(count + 1)]
        chosen = [_most_typical(self._batches[start:end]) for start, end in itertools.pairwise(bounds)]
        return [{name: tensor.to(self.device) for name, tensor in batch.items()} for batch in chosen]

    def step(self, model: nn.Module, batch: Batch) -> None:
        """Runs forward and, in training, backward, gradient clipping and AdamW."""
        output = self._forward(model, batch)
        if self.summary.inference:
            return
        self._scaler.scale(output).backward()
        self._scaler.unscale_(self._optimizer)
        nn.utils.clip_grad_norm_(self._trained, 1.0)
        self._scaler.step(self._optimizer)
        self._scaler.update(_FP16_LOSS_SCALE)
        self._optimizer.zero_grad()

    def results(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """Returns, without dropout, the loss and a sample of the gradients; in inference, of the logits."""
        if self.summary.inference:
            logits = self._forward(model, batch)
            if self.summary.task in ("causal-lm", "masked-lm"):
                logits = logits[batch["attention_mask"].bool()]
            elif self.summary.task == "seq2seq":
                logits = logits[batch["labels"] != -100]
            return {"logits": sample(logits)}
        with _without_dropout(model):
            loss = self._forward(model, batch)
            self._scaler.scale(loss).backward()
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self._trained]
        self._optimizer.zero_grad()
        return {"loss": sample(loss), "gradients": torch.cat([sample(gradient, 4096) for gradient in gradients])}

    def _forward(self, model: nn.Module, batch: Batch) -> Tensor:
        """Returns the loss; in inference, the logits."""
        inference = self.summary.inference
        options = {"use_cache": False} if self.summary.task in ("causal-lm", "seq2seq") else {}
        if inference and self.summary.task != "seq2seq":
            batch = {name: tensor for name, tensor in batch.items() if name != "labels"}
        autocast = torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32 and not inference)
        with torch.set_grad_enabled(not inference), autocast:
            output = model(**batch, **options)
        return output.logits if inference else output.loss


def _most_typical(batches: list[Batch]) -> Batch:
    """Returns the batch nearest to the mean, both in padded tokens, which stock computes, and in real ones."""
    masks = [batch["attention_mask"] for batch in batches]
    sizes = torch.tensor([[mask.numel(), int(mask.sum())] for mask in masks], dtype=torch.float32)
    return batches[int((sizes / sizes.mean(0) - 1).norm(dim=1).argmin())]


def sample(tensor: Tensor, size: int = 2**16) -> Tensor:
    """Returns about `size` evenly spaced elements, on the CPU. The odd step keeps them from falling in one column."""
    return tensor.detach().flatten()[:: tensor.numel() // size | 1].to("cpu", torch.float64, copy=True)


@contextlib.contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """Eval mode, but with the code that training runs: the fused loss, and the kernels at any size."""
    model.eval()
    with_loss = model.get_base_model() if hasattr(model, "peft_config") else model  # type: ignore[operator]
    with_loss.training = True
    try:
        with comparing():
            yield
    finally:
        model.train()


def load_workload(
    name: str,
    texts: list[str],
    device: torch.device,
    *,
    task: Task | None,
    dtype: str | None,
    batch_size: int,
    max_length: int | None,
    lora: bool,
    inference: bool,
    trust_remote_code: bool,
) -> Workload:
    """Trained weights are in fp32, under autocast. Frozen ones are in `dtype`."""
    import transformers

    torch.manual_seed(0)
    dtype = dtype or _default_dtype(device)
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    _check_tokenizer(name, tokenizer)
    task = task or _default_task(config)
    max_length = _checked_max_length(max_length, config, tokenizer)
    if task == "classification":
        config.num_labels = 2
        config.problem_type = "single_label_classification"
        config.pad_token_id = tokenizer.pad_token_id  # a decoder finds each row's last token by it
    # On a GPU, transformers would otherwise fetch kernels from the Hub and run them, if `kernels` is installed.
    hub_kernels = {} if trust_remote_code else {"use_kernels": False}
    with _loading(name):
        model = getattr(transformers, _AUTO_CLASSES[task]).from_pretrained(
            name,
            config=config,
            dtype=dtype if lora or inference else "float32",
            ignore_mismatched_sizes=task == "classification",
            trust_remote_code=trust_remote_code,
            **hub_kernels,
        )
    if lora:
        model = with_lora(model, task)

    batches = _shuffled_batches(texts, tokenizer, task, batch_size, max_length)
    tokens = sum(int(batch["attention_mask"].sum()) for batch in batches)
    summary = Summary(
        model=name,
        task=task,
        lora=lora,
        inference=inference,
        dtype=dtype,
        device=str(device),
        examples=len(texts),
        batch_size=len(batches[0]["input_ids"]),
        max_length=max_length,
        mean_length=tokens / sum(len(batch["input_ids"]) for batch in batches),
        padding=1 - tokens / sum(batch["input_ids"].numel() for batch in batches),
    )
    return Workload(model.to(device).train(not inference), batches, device, summary)


def _default_dtype(device: torch.device) -> str:
    if device.type == "cpu":
        return "float32"
    return "bfloat16" if is_fast_at_bf16(device) else "float16"


def _default_task(config: "PreTrainedConfig") -> Task:
    architecture = "".join(config.architectures or ())
    if "Classification" in architecture:
        return "classification"
    if config.is_encoder_decoder:
        return "seq2seq"
    return "causal-lm" if architecture.endswith(("CausalLM", "LMHeadModel")) else "classification"


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    """Silences transformers' notes on the new head, and turns its many kinds of error into one line."""
    from safetensors import SafetensorError
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise ValueError(f"{name} has code of its own; read it, then pass --trust-remote-code") from error
        cause = str(error).strip().partition("\n")[0]
        if not Path(name).is_dir() and isinstance(error, OSError):
            raise OSError(f"{name} is no folder, and could not be had from the Hugging Face Hub: {cause}") from error
        raise ValueError(f"cannot load {name}: {cause}") from error
    finally:
        logging.set_verbosity(verbosity)


def _check_tokenizer(name: str, tokenizer: "PreTrainedTokenizerBase") -> None:
    """Also gives a decoder's tokenizer the pad token that it lacks, as fine-tuning scripts do."""
    if set(tokenizer.get_vocab()) <= {*tokenizer.all_special_tokens, "\N{LOWER ONE EIGHTH BLOCK}"}:
        raise ValueError(f"{name} has no tokenizer; save one there with tokenizer.save_pretrained")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token


def _checked_max_length(asked: int | None, config: "PreTrainedConfig", tokenizer: "PreTrainedTokenizerBase") -> int:
    limit = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", tokenizer.model_max_length))
    if asked is not None and asked > limit:
        raise ValueError(f"--max-length is {asked}, but the model takes at most {limit} tokens")
    return asked or min(limit, _DEFAULT_MAX_LENGTH)


def with_lora(model: "PreTrainedModel", task: Task) -> nn.Module:
    """Adds adapters in place, with the settings that most recipes have, and returns PEFT's wrapper."""
    import peft

    task_type = {"classification": "SEQ_CLS", "causal-lm": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}.get(task)
    config = peft.LoraConfig(task_type=task_type, r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear")
    adapted = peft.get_peft_model(model, config)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:  # PEFT's zeros would leave A with no gradient to compare
            nn.init.normal_(weight, std=1e-3)
    return adapted


def _shuffled_batches(
    texts: list[str], tokenizer: "PreTrainedTokenizerBase", task: Task, batch_size: int, max_length: int
) -> list[Batch]:
    """Returns whole batches, each padded to its longest example by the collator that `Trainer` is given for it."""
    count = min(len(texts) // batch_size, _MOST_BATCHES) * batch_size or len(texts)
    chosen = random.Random(0).sample(texts, count)
    rows = tokenizer(chosen, truncation=True, max_length=max_length)["input_ids"]
    examples: list[dict[str, object]] = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in rows]
    for example in examples:
        if task == "classification":
            example["label"] = 0  # gradients that cancel could not be compared
        elif task == "seq2seq":
            example["labels"] = example["input_ids"]
    collate = _collator(tokenizer, task)
    return [dict(collate(examples[start : start + batch_size])) for start in range(0, count, batch_size)]


def _collator(tokenizer: "PreTrainedTokenizerBase", task: Task) -> Callable[[list[dict[str, object]]], Batch]:
    import transformers

    if task == "classification":
        return transformers.DataCollatorWithPadding(tokenizer)
    if task == "seq2seq":
        return transformers.DataCollatorForSeq2Seq(tokenizer)
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm=task == "masked-lm")
