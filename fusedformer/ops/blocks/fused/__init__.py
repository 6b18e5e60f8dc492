"""The sublayers, alone or a whole layer of them, as one autograd Function.

    x ─ pre-norm ─ projections ─ attention or activation ─ output projection ─ dropout + add + post-norm

`attention.py` and `feed_forward.py` give the forward and backward passes, from the steps in `projections.py` and
`residual.py`; `function.py` hands them to autograd. Writing the backward out saves the launches that autograd would
put between the single ops:

- one kernel casts all the weights, and cuBLAS writes their gradients in the parameters' own dtype;
- the output projection's bias gradient is summed by the norm's backward kernel, which has that tile in registers;
- the residual's gradient is added by the last matmul, or by the pre-norm's backward kernel;
- one launch finishes the gradients of all biases and norm weights.

This code runs once for each kind of call. Later calls replay its launches and matmuls, so it keeps the rules in
`kernels/launching/replay.py`.
"""
