"""The base of every config table."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """A TOML table. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())
