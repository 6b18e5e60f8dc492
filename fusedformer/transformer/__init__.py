"""The thin model over the ops: its layers, generation, a graphed training step, and saving."""
