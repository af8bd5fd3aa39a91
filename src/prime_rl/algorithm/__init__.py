"""All the maths that a researcher changes: advantages, filters and losses. Only the losses import torch."""

from prime_rl.algorithm.advantages import Outcome, Reply
from prime_rl.algorithm.inputs import LossInputs, LossOutputs

__all__ = ["LossInputs", "LossOutputs", "Outcome", "Reply"]
