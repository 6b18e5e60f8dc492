"""Attention kernels. `sequences` finds a program's rows, `scores` says what is visible, `softmax` weighs it."""
