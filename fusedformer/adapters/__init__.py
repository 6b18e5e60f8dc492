"""`swap`, and the fused subclasses that it gives to torch.nn and Hugging Face modules."""

import sys

from fusedformer.adapters import old_pickles

sys.modules.update({f"{__name__}.{name}": old_pickles for name in ("hf_attention", "hf_classes", "torch_modules")})
