"""`swap`, and the fused subclasses that it gives to torch.nn and Hugging Face modules."""
