"""Settings of the transcripts."""

from pydantic import Field

from prime_rl.configs.base import Section


class TranscriptsConfig(Section):
    """Every rollout as text, in `transcripts/`."""

    max_bytes: int = Field(
        2**30,
        ge=0,
        description="The oldest steps' files are deleted to keep a new one within this, and evals last. 0 writes none.",
    )
