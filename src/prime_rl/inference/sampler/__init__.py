"""The sparse CPU sampler: from logits to token, logprob and mask, with no sort and no bitset."""

from prime_rl.inference.sampler.sampler import Samples, sample

__all__ = ["Samples", "sample"]
