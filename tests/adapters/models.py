"""Tiny random Hugging Face models, their inputs, and the comparison of a swapped model with its stock twin."""

import contextlib
import copy
import warnings

import torch
import transformers
from torch.func import functional_call

import fusedformer as ff
from tests.helpers import DEVICE, names

VOCABULARY = 50
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 48}
_BERT = _TOKENS | _SIZES | {"max_position_embeddings": 32}
_LLAMA = _BERT | {"num_key_value_heads": 1, "head_dim": 16}
_T5 = _TOKENS | {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_heads": 2, "num_layers": 1, "decoder_start_token_id": 1}
_BART = (
    _TOKENS
    | {"d_model": 32, "decoder_start_token_id": 1}
    | {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
    }
)
_WHISPER = {"num_mel_bins": 4, "max_source_positions": 7, "max_target_positions": 32, "begin_suppress_tokens": None}
_EAGER = {"attn_implementation": "eager"}
_SPARSE = {"num_key_value_heads": 2, "kv_lora_rank": 16, "q_lora_rank": 16, "index_topk": 3, "index_n_heads": 2}

MODELS = {
    "bert": ("BertForMaskedLM", _BERT),
    "roberta": ("RobertaForMaskedLM", _BERT),
    "distilbert": ("DistilBertForMaskedLM", _TOKENS | {"dim": 32, "n_heads": 2, "n_layers": 1, "hidden_dim": 48}),
    "gpt2": ("GPT2LMHeadModel", _TOKENS | {"n_embd": 32, "n_head": 2, "n_layer": 1, "n_positions": 32}),
    "llama": ("LlamaForCausalLM", _LLAMA),
    "t5": ("T5ForConditionalGeneration", _T5),
    "bart": ("BartForConditionalGeneration", _BART | {"max_position_embeddings": 32, "forced_eos_token_id": None}),
    "marian": ("MarianMTModel", _BART | {"activation_function": "swish", "forced_eos_token_id": None}),
    "whisper": ("WhisperForConditionalGeneration", _BART | _WHISPER),
    "vit": ("ViTForImageClassification", _SIZES | {"image_size": 8, "patch_size": 4}),
    "gated t5": ("T5ForConditionalGeneration", _T5 | {"feed_forward_proj": "gated-gelu", "num_layers": 2}),
    "bert decoder": ("BertLMHeadModel", _BERT | {"is_decoder": True}),
    "roberta decoder": ("RobertaForCausalLM", _BERT | {"is_decoder": True}),
    "xlm-roberta": ("XLMRobertaForMaskedLM", _BERT),
    "mistral": ("MistralForCausalLM", _LLAMA | {"sliding_window": 3}),
    "qwen2": ("Qwen2ForCausalLM", _LLAMA),
    "qwen3": ("Qwen3ForCausalLM", _LLAMA),
    # These have no row in the table of families.
    "gemma2": ("Gemma2ForCausalLM", _LLAMA | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4} | _EAGER),
    "gpt-oss": ("GptOssForCausalLM", _LLAMA | {"num_local_experts": 2, "num_experts_per_tok": 1}),
    "opt": ("OPTForCausalLM", _BERT | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "sparse": ("DeepseekV32ForCausalLM", _BERT | _SPARSE),
    "electra": ("ElectraForMaskedLM", _BERT | {"embedding_size": 16}),
    "modernbert": ("ModernBertForMaskedLM", _BERT | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}),
    "phi3": ("Phi3ForCausalLM", _LLAMA | {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 32}),
    "smollm3": ("SmolLM3ForCausalLM", _LLAMA | {"no_rope_layer_interval": 2}),
    "gemma": ("GemmaForCausalLM", _LLAMA),
    "mbart": ("MBartForConditionalGeneration", _BART | {"max_position_embeddings": 32, "forced_eos_token_id": None}),
    "m2m100": ("M2M100ForConditionalGeneration", _BART | {"max_position_embeddings": 32}),
    "pegasus": ("PegasusForConditionalGeneration", _BART | {"max_position_embeddings": 32}),
    "mt5": ("MT5ForConditionalGeneration", _T5 | {"num_decoder_layers": 1}),
    "bloom": ("BloomForCausalLM", _TOKENS | {"hidden_size": 32, "n_head": 2, "n_layer": 1}),
}
FAMILIES, RELATIVES = list(MODELS)[:10], list(MODELS)[10:17]


def build(name, **options):
    """In eval mode, with weights that make each part matter: no bias is 0, and no norm's scale is 1."""
    class_name, settings = MODELS[name]
    cls = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = cls(cls.config_class(**settings | options))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.15) if parameter.dim() > 1 else parameter.add_(torch.randn_like(parameter) * 0.2)
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_()
    return model.to(DEVICE).eval()


def swapped_copy(model, **options):
    """Without the first call's comparison, which would add launches, and hide a wrong result behind the stock one."""
    twin = copy.deepcopy(model)
    ff.swap(twin, **{"check": False} | options)
    return twin


def enable_checkpointing(model, reentrant):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # newer releases have renamed it
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})


def batch(model, padding=None, labels=False):
    generator = torch.Generator().manual_seed(1)

    def tokens(length):
        ids, mask = torch.randint(3, VOCABULARY, (2, length), generator=generator), torch.ones(2, length).long()
        if padding:
            mask[1, slice(2) if padding == "left" else slice(-2, None)] = 0
        return ids, mask

    ids, mask = tokens(7)
    inputs = {
        "input_ids": {"input_ids": ids, "attention_mask": mask},
        "input_features": {"input_features": torch.randn(2, 4, 14, generator=generator)},
        "pixel_values": {"pixel_values": torch.randn(2, 3, 8, 8, generator=generator)},
    }[model.main_input_name]
    if model.config.is_encoder_decoder:
        ids, mask = tokens(5)
        inputs |= {} if labels else {"decoder_input_ids": ids, "decoder_attention_mask": mask}
    elif padding and "pixel_values" in inputs:
        inputs["attention_mask"] = tokens(5)[1]
    if labels:
        inputs["labels"] = ids.masked_fill(mask == 0, -100)
    return {name: value.to(DEVICE) for name, value in inputs.items()}


def assert_same(swapped, stock, inputs, pick=lambda output: output.logits, autocast=None):
    """The accuracy rule, on the output and on every parameter's gradient."""

    def running(model):
        def run(**tensors):
            arguments = {name: tensors.pop(name) for name in inputs}
            with torch.autocast(DEVICE, autocast) if autocast else contextlib.nullcontext():
                return pick(functional_call(model, tensors, (), arguments))

        return run

    ff.testing.assert_accurate(running(swapped), running(stock), dict(stock.named_parameters()) | inputs)


def kernels_in(launches):
    """Which of "attention", "norm" and "ffn" ran forward."""
    return {kind for kind in ("attention", "norm", "ffn") for name in names(launches) if name.startswith(kind)}


def attention_forwards(launches):
    return sum(name.startswith("attention") and name.endswith("forward") for name in names(launches))


def fused_functions_behind(output):
    """For each fused Function that its backward will run, the number of sublayers in that."""
    nodes, pending = set(), [output.grad_fn]
    for node in pending:
        if node is not None and node not in nodes:
            nodes.add(node)
            pending += [source for source, _ in node.next_functions]
    return sorted(len(node.program.value.program.sublayers) for node in nodes if node.name() == "BlockBackward")
