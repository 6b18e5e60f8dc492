"""`start.py` sets a run up, `loop.py` runs it, and `update.py` is one optimiser step."""
