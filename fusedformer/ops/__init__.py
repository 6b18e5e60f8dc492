"""The public functions: input checks, the choice of backend, autograd Functions and the torch path."""
