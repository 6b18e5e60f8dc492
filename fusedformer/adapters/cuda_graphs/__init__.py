"""An unpadded stack's layers as CUDA graphs, under an unchanged training loop.

stack.py     which graph serves a call, and when the layers run eagerly
lanes.py     the memory that graphs share, and their replay as one autograd node
capture.py   the forward and backward graphs for inputs of one shape
weights.py   the tensors whose addresses those hold
"""
