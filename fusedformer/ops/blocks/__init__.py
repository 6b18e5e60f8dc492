"""A Transformer's two sublayers, each with its norms, dropout and residual as one autograd Function.

`attention.py` and `feed_forward.py` hold the public functions. The rest is shared: `frame.py` checks what surrounds a
sublayer and composes it from the single ops, `function.py` fuses it, and `stacks.py` handles its projections.
"""

from fusedformer.ops.blocks.attention import attention_block
from fusedformer.ops.blocks.feed_forward import feed_forward_block

__all__ = ["attention_block", "feed_forward_block"]
