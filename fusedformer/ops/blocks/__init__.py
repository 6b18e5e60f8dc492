"""A Transformer's two sublayers, as values that are checked once and then run.

projection.py, residual.py      the parts: weights with any LoRA, and the norms and dropout around a sublayer
feed_forward.py, attention.py   the sublayers, which run either composed of the single ops or fused
layer.py                        several of them in turn
fused/                          their forward and backward passes, written out, as one autograd Function
reading.py                      the parts of torch's and PEFT's modules
public.py                       `ff.attention_block` and `ff.feed_forward_block`, which build a sublayer and run it
"""

from fusedformer.ops.blocks.attention import AttentionSublayer
from fusedformer.ops.blocks.attention_batch import AttentionBatch
from fusedformer.ops.blocks.feed_forward import FeedForwardSublayer, Mlp
from fusedformer.ops.blocks.layer import Step, run_layer
from fusedformer.ops.blocks.projection import Lora, Projection, ProjectionLike, project
from fusedformer.ops.blocks.public import attention_block, feed_forward_block
from fusedformer.ops.blocks.reading import read_norm, read_projection
from fusedformer.ops.blocks.residual import Dropout, Residual, Stream, as_stream, drop

__all__ = [
    "AttentionBatch",
    "AttentionSublayer",
    "Dropout",
    "FeedForwardSublayer",
    "Lora",
    "Mlp",
    "Projection",
    "ProjectionLike",
    "Residual",
    "Step",
    "Stream",
    "as_stream",
    "attention_block",
    "drop",
    "feed_forward_block",
    "project",
    "read_norm",
    "read_projection",
    "run_layer",
]
