"""`swap`, and the fused subclasses that it gives to torch.nn and Hugging Face modules."""

from fusedformer.adapters import old_pickles

old_pickles.register_modules()
