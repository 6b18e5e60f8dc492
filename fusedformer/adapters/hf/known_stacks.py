"""The models of transformers that embed tokens and run a stack of layers, and that we have read, as data.

In each, the mask goes only to attention, unknown keywords reach the layers, and nothing else mixes tokens.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

from fusedformer.adapters.known_code import KnownCode


@dataclass(frozen=True)
class Stack:
    code: KnownCode
    layers: str = "layers"
    causal: bool | Literal["is_decoder"] = False  # or the config says so
    loop: KnownCode | None = None  # of the module that holds the layers, if that is another
    windows: Literal["sliding_window", "layer_types"] | None = None  # what in the config gives layers a window

    def layers_of(self, module: Any) -> Any:
        return module.get_submodule(self.layers)

    def is_causal(self, module: Any) -> bool:
        return bool(module.config.is_decoder) if self.causal == "is_decoder" else bool(self.causal)

    def window_of_each_layer(self, module: Any) -> list[int | None]:
        """For each layer, how many tokens the stock mask shows a query on one side, itself included."""
        window = None if self.windows is None else module.config.sliding_window
        if window is not None and not self.causal:
            window += 1
        if self.windows == "layer_types":
            return [window if kind == "sliding_attention" else None for kind in module.config.layer_types]
        return [window] * len(self.layers_of(module))


_BERT = Stack(
    KnownCode("bert.BertModel", "ee9fa55359", "830263d637"),
    "encoder.layer",
    "is_decoder",
    loop=KnownCode("bert.BertEncoder", "98f18b7587", "f99223ec82"),
)
STACKS = (
    _BERT,
    replace(_BERT, code=KnownCode("electra.ElectraModel", "8933a5b40e", "c2e50b7e70")),
    Stack(
        KnownCode("distilbert.DistilBertModel", "16cd3140f8"),
        "transformer.layer",
        loop=KnownCode("distilbert.Transformer", "1aca193a32"),
    ),
    Stack(KnownCode("modernbert.ModernBertModel", "70934f27b0"), windows="layer_types"),
    Stack(KnownCode("t5.T5Stack", "3e501f9dca", "a6db51dc36"), "block", "is_decoder"),
    Stack(KnownCode("bart.BartEncoder", "482ee721ba", "7e8b7c3807")),
    Stack(KnownCode("bart.BartDecoder", "ecc8c015a5", "c9321f5a26"), causal=True),
    Stack(KnownCode("marian.MarianEncoder", "f91f29a9a6", "581584f596")),
    Stack(KnownCode("marian.MarianDecoder", "095869745b", "c3dd77eb65"), causal=True),
    Stack(KnownCode("mbart.MBartEncoder", "41e6c58cb7", "f3f47fa1e8")),
    Stack(KnownCode("mbart.MBartDecoder", "25bfeca8c6", "12da7016c3"), causal=True),
    Stack(KnownCode("m2m_100.M2M100Encoder", "e632dd7b4a", "dfdb0a504b")),
    Stack(KnownCode("m2m_100.M2M100Decoder", "b164d46f4e", "4636f4d4b6"), causal=True),
    Stack(KnownCode("pegasus.PegasusEncoder", "4a96f8e30f", "4a9fe0061c")),
    Stack(KnownCode("pegasus.PegasusDecoder", "6586c5a91a", "4430eafd87"), causal=True),
    Stack(KnownCode("gpt2.GPT2Model", "9ac4b8ef51", "737a1ef990"), "h", causal=True),
    Stack(KnownCode("llama.LlamaModel", "c42497f1a2", "56aa27d694"), causal=True),
    Stack(KnownCode("gemma.GemmaModel", "3b064e4836", "21ce3ab5cc"), causal=True),
    Stack(KnownCode("mistral.MistralModel", "444eff7c74", "8a46113969"), causal=True, windows="sliding_window"),
    Stack(KnownCode("qwen2.Qwen2Model", "8bc8847cd4", "42236c51ed"), causal=True, windows="layer_types"),
)
