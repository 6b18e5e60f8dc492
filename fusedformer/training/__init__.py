"""From two text files to a translator."""

import importlib.util

# Checked at once, or a run could fail at its first plot.
for _name in ("sentencepiece", "sacrebleu", "matplotlib"):
    if importlib.util.find_spec(_name) is None:
        raise ImportError(f"training and translating need {_name}: in fusedformer's folder, pip install '.[train]'")
