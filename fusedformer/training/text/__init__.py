"""From files to sentences to token ids. Nothing here imports torch."""
