"""An unpadded stack's layers as CUDA graphs, under an unchanged training loop.

capture.py   the forward and backward graphs for inputs of one shape
lanes.py     the memory that graphs share, and their replay as one autograd node
stack.py     which graph serves a call, and when the layers run eagerly
"""
