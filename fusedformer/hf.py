"""For Hugging Face's models. Importing this lets them load with `attn_implementation="fusedformer"`."""

from fusedformer.adapters.hf.by_name import NAME
from fusedformer.adapters.hf.trainer import FusedLabelSmoothing

__all__ = ["NAME", "FusedLabelSmoothing"]
