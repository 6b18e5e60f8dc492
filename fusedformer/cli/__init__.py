"""The `fusedformer` command."""
