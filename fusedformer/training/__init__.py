"""From text files to a translator.

`text/` turns files into sentences and token ids, `trainer/` trains a model on them, `translator.py` runs it, and
`export/` hands it to other libraries.
"""
