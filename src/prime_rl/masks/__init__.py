"""The one mask type and its byte format. Needs NumPy alone."""

from prime_rl.masks.encoding import MAX_DECODED_BYTES
from prime_rl.masks.layout import MAX_NARROW_IDS, MAX_VOCAB_SIZE
from prime_rl.masks.masks import SamplingMasks
from prime_rl.masks.tails import TailDraws

__all__ = ["MAX_DECODED_BYTES", "MAX_NARROW_IDS", "MAX_VOCAB_SIZE", "SamplingMasks", "TailDraws"]
