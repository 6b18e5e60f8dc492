"""Today's architectures, tiny, in training mode and without dropout."""

import copy

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.helpers import DEVICE

VOCABULARY = 96
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = _SIZES | _TOKENS | {"initializer_range": 0.2}
GROUPED = ENCODER | {"num_key_value_heads": 1, "max_position_embeddings": 64}
LLAMA = GROUPED | {"head_dim": 16}
_WINDOWS = {"sliding_window": 4, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_LINEAR = {f"linear_{x}_head_dim": 8 for x in ("key", "value")} | {f"linear_num_{x}_heads": 2 for x in ("key", "value")}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
_ROUTING = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_hidden_layers": 2}
_T5 = _TOKENS | {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
BART = (
    _TOKENS
    | {"d_model": 32, "max_position_embeddings": 64, "decoder_start_token_id": 1, "init_std": 0.2}
    | {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 64))
    }
)
VISION = _SIZES | {"image_size": 16, "patch_size": 8}
_TOWERS = {"text_config": ENCODER, "vision_config": VISION}
_CONVOLUTIONS = {"conv_dim": (16, 16), "conv_stride": (4, 4), "conv_kernel": (8, 8), "num_conv_pos_embeddings": 8}
_MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}}
_PATCHES = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 4,
}
_IMAGE_TOKENS = {"image_token_id": 95, "video_token_id": 94, "vision_start_token_id": 93}

# By transformers' name for the architecture: (task, config)
ARCHITECTURES = {
    "llama": ("causal", LLAMA),
    "qwen2": ("causal", LLAMA),
    "qwen3": ("causal", LLAMA),
    "mistral": ("causal", LLAMA | {"sliding_window": 4}),
    "qwen3_moe": ("causal", LLAMA | _EXPERTS | {"num_experts": 4}),
    "mixtral": ("causal", LLAMA | {"num_local_experts": 4}),
    "qwen3_5_text": (
        "causal",
        LLAMA | _LINEAR | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    ),
    "gemma2": ("causal", LLAMA | _WINDOWS | {"final_logit_softcapping": 2.0, "attn_implementation": "eager"}),
    "gemma3_text": ("causal", LLAMA | _WINDOWS),
    "gemma4_text": (
        "causal",
        LLAMA
        | _WINDOWS
        | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8, "global_head_dim": 16},
    ),
    "phi3": ("causal", GROUPED),
    "gpt_oss": ("causal", LLAMA | _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "deepseek_v3": ("causal", GROUPED | _EXPERTS | _LATENT | _ROUTING | {"num_key_value_heads": 2}),
    "olmo2": ("causal", GROUPED),
    "granite": ("causal", GROUPED | {"logits_scaling": 4.0, "residual_multiplier": 0.3}),
    "smollm3": ("causal", GROUPED),
    "glm4": ("causal", LLAMA),
    "gpt2": ("causal", _TOKENS | {"n_embd": 32, "n_head": 2, "n_layer": 1, "initializer_range": 0.2}),
    "gpt_neox": ("causal", ENCODER),
    "opt": ("causal", ENCODER | {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.2}),
    "bert": ("masked", ENCODER),
    "xlm-roberta": ("masked", ENCODER),
    "modernbert": (
        "masked",
        ENCODER | {"local_attention": 4, "num_hidden_layers": 2, "cls_token_id": 1, "sep_token_id": 2},
    ),
    "deberta-v2": (
        "masked",
        ENCODER | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
    ),
    "mpnet": ("masked", ENCODER),
    "electra": ("masked", ENCODER | {"embedding_size": 32}),
    "camembert": ("masked", ENCODER),
    "esm": ("masked", ENCODER | {"position_embedding_type": "rotary", "mask_token_id": 2}),
    "clip": ("contrastive", _TOWERS | {"projection_dim": 16}),
    "siglip": ("contrastive", _TOWERS),
    "vit": ("image", VISION),
    "dinov2": ("image", VISION),
    "swin": (
        "image",
        {"image_size": 8, "patch_size": 2, "embed_dim": 32, "depths": [2], "num_heads": [2], "window_size": 2},
    ),
    "wav2vec2": ("audio", ENCODER | _CONVOLUTIONS | {"num_conv_pos_embedding_groups": 2, "apply_spec_augment": False}),
    "t5": ("seq2seq", _T5),
    "mt5": ("seq2seq", _T5 | {"num_decoder_layers": 1}),
    "bart": ("seq2seq", BART),
    "marian": ("seq2seq", BART | {"activation_function": "swish", "decoder_vocab_size": VOCABULARY}),
    "m2m_100": ("seq2seq", BART),
    "mbart": ("seq2seq", BART),
    "pegasus": ("seq2seq", BART),
    "qwen2_5_vl": (
        "patches",
        _IMAGE_TOKENS
        | {
            "text_config": GROUPED | _MROPE,
            "vision_config": _PATCHES | {"window_size": 16, "fullatt_block_indexes": [0]},
        },
    ),
    "qwen3_vl": (
        "patches",
        _IMAGE_TOKENS
        | {
            "text_config": LLAMA | _MROPE,
            "vision_config": _PATCHES | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        },
    ),
    "llava": (
        "picture",
        {
            "text_config": LLAMA | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
            "image_token_index": 95,
            "vision_feature_layer": -1,
        },
    ),
}
_AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "patches": "AutoModelForImageTextToText",
    "picture": "AutoModelForImageTextToText",
}


class OwnNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(width)), None

    def forward(self, x):
        return F.layer_norm(x, self.gain.shape, self.gain, self.shift, 1e-5)


class OwnBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first_norm, self.second_norm = OwnNorm(width), OwnNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0))

    def forward(self, x):
        heads = self.qkv(self.first_norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.second_norm(x))


class OwnGPT(nn.Module):
    """In the style of nanoGPT: it owes nothing to transformers."""

    def __init__(self, width=32):
        super().__init__()
        self.tokens, self.block, self.norm = nn.Embedding(VOCABULARY, width), OwnBlock(width), OwnNorm(width)
        self.lm_head = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, ids, targets=None):
        x = self.norm(self.block(self.tokens(ids)))
        if targets is None:
            return self.lm_head(x[:, [-1], :]), None
        logits = self.lm_head(x)
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)


def _inputs(task, image_size):
    generator = torch.Generator().manual_seed(1)
    ids, mask = torch.randint(3, 90, (2, 10), generator=generator), torch.ones(2, 10).long()
    mask[1, 6:] = 0
    text = {"input_ids": ids, "attention_mask": mask}
    labelled = text | {"labels": ids.masked_fill(mask == 0, -100)}
    image = {"pixel_values": torch.randn(2, 3, image_size, image_size, generator=generator)}
    if task in ("patches", "picture"):
        ids[:, 0], ids[:, 1:5] = 93, 95
    patches = {
        "pixel_values": torch.randn(32, 96, generator=generator),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * 2),
    }
    return {
        "contrastive": text | image | {"return_loss": True},
        "image": image,
        "audio": {"input_values": torch.randn(2, 200, generator=generator)},
        "patches": labelled | patches | {"mm_token_type_ids": (ids == 95).int()},
        "picture": labelled | image,
        "own": {"ids": ids, "targets": ids.roll(1)},
        "timm": {"x": image["pixel_values"]},
    }.get(task, labelled)


def without_dropout(config):
    for name, value in vars(config).items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
        elif isinstance(value, transformers.PreTrainedConfig):
            without_dropout(value)
    return config


def build(name, table=ARCHITECTURES):
    """(model, inputs)"""
    torch.manual_seed(0)
    task, settings = table.get(name, (name, {}))
    if task == "own":
        model = OwnGPT()
    elif task == "timm":
        from timm.models import VisionTransformer

        model = VisionTransformer(16, 8, num_classes=5, embed_dim=32, depth=1, num_heads=2)
    else:
        config = without_dropout(transformers.AutoConfig.for_model(name, **copy.deepcopy(settings)))
        model = getattr(transformers, _AUTO_CLASSES.get(task, "AutoModel")).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    inputs = _inputs(task, settings.get("image_size", 16))
    return model.to(DEVICE).train(), {key: x.to(DEVICE) if torch.is_tensor(x) else x for key, x in inputs.items()}


def loss_and_gradients(model, inputs):
    """(output, loss, all gradients in one vector)"""
    model.zero_grad()
    output = model(**inputs)
    loss = output.get("loss", output[0]) if isinstance(output, dict) else output[-1]
    if loss.dim():
        loss = (loss * torch.randn(loss.shape, generator=torch.Generator().manual_seed(2)).to(DEVICE)).sum()
    loss.backward()
    return output, loss.detach(), torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])
