"""Settings of the transcripts."""

from pydantic import Field

from prime_rl.configs.base import Section


class TranscriptsConfig(Section):
    """Every rollout as text, in `transcripts/`."""

    max_bytes: int = Field(2**30, ge=0, description="Past this, the oldest steps' files are deleted. 0 writes none.")
