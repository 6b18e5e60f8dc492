"""`python -m fusedformer`, which is how `torchrun -m` starts the command."""

from fusedformer.cli import app

app(prog_name="fusedformer")
