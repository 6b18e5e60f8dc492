"""Benchmarks of fusedformer beside its peers: `python -m bench --help`."""
