"""The state of a search. It lives on the device and changes in place, so that a step can be a CUDA graph."""

from typing import NamedTuple

from torch import Tensor


class Search(NamedTuple):
    """For S sentences of K beams each; greedy search and sampling have one. All is contiguous, and integers int64."""

    tokens: Tensor  # [S, K]: what the model reads next
    positions: Tensor  # [S, K]: of those tokens
    lengths: Tensor  # [S, K]: the KV cache slots that they see, their own included; 0 once the sentence has ended
    steps: Tensor  # [S]: how many were taken, also since the sentence ended
    limits: Tensor  # [S]: the most tokens
    checksum: Tensor  # fp32 [S]: adds up each step's highest score, so that NaN or infinity shows
    output: Tensor  # [S, capacity]: the tokens so far or, with beams, the best finished sentence so far


class Beams(NamedTuple):
    """The likeliest unfinished prefixes of each sentence, best first."""

    scores: Tensor  # fp32 [S, K]: their log-probabilities
    prefixes: Tensor  # [S, K, capacity]: their tokens
    ancestors: Tensor  # [S, K, capacity]: the KV cache row that holds each position, so that the cache never moves
    best: Tensor  # fp32 [S]: the score of `Search.output`, with the length penalty
    finished: Tensor  # [S]: how many candidates have ended


class Candidates(NamedTuple):
    """Each sentence's 2 K best continuations, [S, 2 K] and best first. At most K are the end token, so K can go on."""

    scores: Tensor
    parents: Tensor  # the beams that they continue
    tokens: Tensor
