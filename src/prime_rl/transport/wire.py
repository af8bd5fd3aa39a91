"""The server's own routes, as both ends see them."""

import msgspec

TOKEN_VARIABLE = "PRIME_RL_TOKEN"
STATUS_ROUTE = "/prime/status"
WEIGHTS_ROUTE = "/prime/weights"
MIN_VERSION_HEADER = "X-Min-Policy-Version"
MISSING_MASK = "A token has no sampling mask"  # how that error's message begins


class ServerStatus(msgspec.Struct, frozen=True):
    model: str
    vocab_size: int
    policy_version: int
    patches: list[str]
    mask_path: str
    logprobs: str  # "processed" or "raw"


class WeightUpdate(msgspec.Struct, frozen=True):
    version: int
    path: str  # a broadcast folder, as the server sees it
