"""The layers of transformers that we have read, as data: what each kind calls its norms, projections and options.

A row fits every class whose code has the row's digest, whatever its model is called.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

from fusedformer.adapters.known_code import KnownCode


@dataclass(frozen=True)
class Attention:
    """A kind of attention module. Parts are named by their paths in it; the defaults are Llama's."""

    code: KnownCode
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # or one projection that makes all three
    out: str | None = "o_proj"  # None where the layer keeps it
    head_size: str = "head_dim"
    scale: str | None = "scaling"  # None for 1 / sqrt(head size)
    dropout: str = "attention_dropout"
    output_dropout: str | None = None
    rope: bool | str = False  # or the attribute that says so
    qk_norm: bool = False
    window: Literal["module", "config"] | None = None  # who holds `sliding_window`

    def window_of(self, module: Any) -> int | None:
        """How many tokens a query sees on one side, itself included."""
        if self.window is None:
            return None
        return getattr(module if self.window == "module" else module.config, "sliding_window", None)


@dataclass(frozen=True)
class SpreadMlp:
    """An MLP that is no module of its own."""

    up: str
    activation: str | None  # None where the code has GELU written in it
    down: str
    dropout: str | None = None


@dataclass(frozen=True)
class Step:
    """One sublayer: `norm(x + dropout(branch(x)))`, or `x + dropout(branch(norm(x)))`."""

    branch: Any  # the path of an attention module or an MLP, or a SpreadMlp
    norm: str
    dropout: str | None = None
    out: str | None = None  # attention's output projection, if the layer keeps it


@dataclass(frozen=True)
class Layer:
    """A kind of layer. Parts are named by their paths in it."""

    code: KnownCode
    norm_first: bool | str  # or the attribute that says so
    attention: Step
    mlp: Step
    cross_attention: Step | None = None
    wrappers: tuple[tuple[str, KnownCode], ...] = ()  # children whose work the fused layer does without calling them
    fp16_clamp: Literal["always", "on overflow"] | None = None
    relative_bias: bool = False  # T5: each layer returns its position biases, and the next one is given them


@dataclass(frozen=True)
class SplitLayer:
    """A kind of layer whose attention we do not know, and whose `method` ends in `output(intermediate(x), x)`."""

    code: KnownCode
    method: str
    mlp: Step
    wrappers: tuple[tuple[str, KnownCode], ...]
    norm_first: bool = False


_BERT_HEADS: dict[str, Any] = {"head_size": "attention_head_size", "dropout": "dropout.p"}
_BART_HEADS: dict[str, Any] = {"out": "out_proj", "dropout": "dropout"}

ATTENTIONS = (
    Attention(
        KnownCode("bert.BertSelfAttention", "b76c9ae915", "493b8f1e6f"), ("query", "key", "value"), None, **_BERT_HEADS
    ),
    Attention(
        KnownCode("distilbert.DistilBertSelfAttention", "27638e8f99"),
        ("q_lin", "k_lin", "v_lin"),
        "out_lin",
        **_BERT_HEADS,
    ),
    Attention(
        KnownCode("modernbert.ModernBertAttention", "1ffcdb8290"),
        ("Wqkv",),
        "Wo",
        scale=None,
        output_dropout="out_drop",
        rope=True,
        window="module",
    ),
    Attention(KnownCode("vit.ViTAttention", "b2c85b2353")),
    Attention(KnownCode("clip.CLIPAttention", "a193d26a75"), scale="scale", **_BART_HEADS),
    Attention(KnownCode("siglip.SiglipAttention", "b5a1296a3e"), scale="scale", **_BART_HEADS),
    Attention(KnownCode("bart.BartAttention", "c6efcde978", "e9f4befcde"), **_BART_HEADS),
    Attention(KnownCode("whisper.WhisperAttention", "359cde2048", "a4856f20ff"), **_BART_HEADS),
    Attention(KnownCode("opt.OPTAttention", "5447f56612", "7e03c71e13"), **_BART_HEADS),
    Attention(
        KnownCode("t5.T5Attention", "b1530a3bc7", "c0c3224d9c"),
        ("q", "k", "v"),
        "o",
        "key_value_proj_dim",
        dropout="dropout",
    ),
    Attention(
        KnownCode("gpt2.GPT2Attention", "83d70853d2", "154f4ae340"),
        ("c_attn",),
        "c_proj",
        dropout="attn_dropout.p",
        output_dropout="resid_dropout",
    ),
    Attention(KnownCode("llama.LlamaAttention", "e087eddce9", "b3ab1fbd9c"), rope=True),
    Attention(KnownCode("mistral.MistralAttention", "678b0b98a6", "e9f7661dcb"), rope=True, window="config"),
    Attention(KnownCode("phi3.Phi3Attention", "697d2cfe7d", "d3cb1b5a11"), ("qkv_proj",), rope=True, window="config"),
    Attention(KnownCode("qwen2.Qwen2Attention", "6d7d85f6f7", "46f11c88c7"), rope=True, window="module"),
    Attention(KnownCode("qwen3.Qwen3Attention", "e4f948c191", "f7defae88d"), rope=True, qk_norm=True, window="module"),
    Attention(KnownCode("smollm3.SmolLM3Attention", "1e4cb91c42", "dbdb4cf879"), rope="use_rope", window="module"),
)

BERT_OUTPUT = KnownCode("bert.BertOutput", "c187c97b29")
_BERT_MLP = Step(
    SpreadMlp("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense"),
    "output.LayerNorm",
    "output.dropout",
)
_BERT_MLP_WRAPPERS = ("intermediate", KnownCode("bert.BertIntermediate", "098081d297")), ("output", BERT_OUTPUT)
_BERT = Layer(
    KnownCode("bert.BertLayer", "ad069a9804", "f80239b57d"),
    norm_first=False,
    attention=Step(
        "attention.self", "attention.output.LayerNorm", "attention.output.dropout", "attention.output.dense"
    ),
    mlp=_BERT_MLP,
    wrappers=(
        ("attention", KnownCode("bert.BertAttention", "c865af9a97", "4a5df5d70b")),
        ("attention.output", BERT_OUTPUT),
        *_BERT_MLP_WRAPPERS,
    ),
)

_BART = Layer(
    KnownCode("bart.BartEncoderLayer", "977662fa66"),
    norm_first=False,
    attention=Step("self_attn", "self_attn_layer_norm", "dropout"),
    mlp=Step(SpreadMlp("fc1", "activation_fn", "fc2", "activation_dropout"), "final_layer_norm", "dropout"),
)
_BART_DECODER = replace(_BART, cross_attention=Step("encoder_attn", "encoder_attn_layer_norm", "dropout"))

_T5_SELF = ("layer.0", KnownCode("t5.T5LayerSelfAttention", "c758ce5d02", "188a78cc78"))
_T5_CROSS = KnownCode("t5.T5LayerCrossAttention", "1d7fa2811a", "16ae3ab943")
_T5_MLP = KnownCode("t5.T5LayerFF", "6e39be5935")
_T5 = Layer(
    KnownCode("t5.T5Block", "bea540547d", "2b4e8d736c"),
    norm_first=True,
    attention=Step("layer.0.SelfAttention", "layer.0.layer_norm", "layer.0.dropout"),
    mlp=Step("layer.1.DenseReluDense", "layer.1.layer_norm", "layer.1.dropout"),
    wrappers=(_T5_SELF, ("layer.1", _T5_MLP)),
    relative_bias=True,
)

LAYERS = (
    _BERT,
    Layer(
        KnownCode("distilbert.TransformerBlock", "e124504259"),
        False,
        Step("attention", "sa_layer_norm"),
        Step(SpreadMlp("ffn.lin1", "ffn.activation", "ffn.lin2"), "output_layer_norm", "ffn.dropout"),
        wrappers=(("ffn", KnownCode("distilbert.FFN", "7cc3125e6b")),),
    ),
    Layer(
        KnownCode("modernbert.ModernBertEncoderLayer", "887e6a1f5a"),
        True,
        Step("attn", "attn_norm"),
        Step("mlp", "mlp_norm"),
    ),
    Layer(
        KnownCode("vit.ViTLayer", "0b33c43644"),
        True,
        Step("attention", "layernorm_before", "dropout"),
        Step("mlp", "layernorm_after", "dropout"),
    ),
    Layer(
        KnownCode("clip.CLIPEncoderLayer", "eca3141e18"),
        True,
        Step("self_attn", "layer_norm1"),
        Step("mlp", "layer_norm2"),
    ),
    Layer(KnownCode("gpt2.GPT2Block", "2823cdebf3", "5e01d1735f"), True, Step("attn", "ln_1"), Step("mlp", "ln_2")),
    Layer(
        KnownCode("llama.LlamaDecoderLayer", "5b560fc4f1", "d58a19c356"),
        True,
        Step("self_attn", "input_layernorm"),
        Step("mlp", "post_attention_layernorm"),
    ),
    Layer(
        KnownCode("phi3.Phi3DecoderLayer", "6590906e5d", "7dc6e51e14"),
        True,
        Step("self_attn", "input_layernorm", "resid_attn_dropout"),
        Step("mlp", "post_attention_layernorm", "resid_mlp_dropout"),
    ),
    replace(_BART, fp16_clamp="on overflow"),
    replace(_BART, code=KnownCode("mbart.MBartEncoderLayer", "27f3de3892"), norm_first=True, fp16_clamp="always"),
    replace(_BART_DECODER, code=KnownCode("bart.BartDecoderLayer", "c110e1dc9f", "1d90140e9c")),
    replace(_BART_DECODER, code=KnownCode("mbart.MBartDecoderLayer", "aec636a0e2", "aef44b275a"), norm_first=True),
    replace(_BART_DECODER, code=KnownCode("whisper.WhisperDecoderLayer", "bead6520c5", "e2b7b5298a"), norm_first=True),
    replace(
        _BART,
        code=KnownCode("opt.OPTDecoderLayer", "9710acde14", "44356de664"),
        norm_first="do_layer_norm_before",
        mlp=replace(_BART.mlp, branch=SpreadMlp("fc1", "activation_fn", "fc2")),
    ),
    _T5,
    replace(
        _T5,
        cross_attention=Step("layer.1.EncDecAttention", "layer.1.layer_norm", "layer.1.dropout"),
        mlp=Step("layer.2.DenseReluDense", "layer.2.layer_norm", "layer.2.dropout"),
        wrappers=(_T5_SELF, ("layer.1", _T5_CROSS), ("layer.2", _T5_MLP)),
    ),
)

SPLIT_LAYERS = (
    SplitLayer(
        KnownCode("bert.BertLayer.feed_forward_chunk", "40139c0e62"),
        "feed_forward_chunk",
        _BERT_MLP,
        _BERT_MLP_WRAPPERS,
    ),
    SplitLayer(KnownCode("mpnet.MPNetLayer", "6b30bfb4dd"), "forward", _BERT_MLP, _BERT_MLP_WRAPPERS),
    SplitLayer(KnownCode("deberta_v2.DebertaV2Layer", "b4ab2e47b6"), "forward", _BERT_MLP, _BERT_MLP_WRAPPERS),
    SplitLayer(
        KnownCode("esm.EsmLayer.feed_forward_chunk", "a83140c4d3"),
        "feed_forward_chunk",
        Step(SpreadMlp("intermediate.dense", None, "output.dense"), "LayerNorm", "output.dropout"),
        (
            ("intermediate", KnownCode("esm.EsmIntermediate", "b2af92253f")),
            ("output", KnownCode("esm.EsmOutput", "af75704e88")),
        ),
        norm_first=True,
    ),
)
