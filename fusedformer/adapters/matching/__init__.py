"""From an observation to a plan: which norms, MLPs and attention it computes, with their weights by path.

A plan holds no module and no tensor. Where there is none, a `Refusal` says why.
"""
