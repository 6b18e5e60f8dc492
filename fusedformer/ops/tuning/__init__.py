"""`fusedformer tune`: the calls that it times, the tiles that it tries, and the tuner."""
