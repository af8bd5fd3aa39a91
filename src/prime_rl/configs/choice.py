"""A table whose keys depend on its `type`."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import ConfigDict, ValidationInfo, field_validator

from prime_rl.configs.base import Section


class Choice(Section):
    """A table whose first key, `type`, decides which of the others apply, and their defaults."""

    model_config = ConfigDict(validate_default=True)

    # For each type, its keys and their defaults, with `...` for a required one. A key that none lists applies to all.
    KEYS: ClassVar[dict[str, dict[str, Any]]]
    SYNONYMS: ClassVar[dict[str, str]] = {}  # other names for its keys
    SHARED: ClassVar[frozenset[str]] = frozenset()  # keys that mean the same in each type that has them

    @field_validator("*", mode="before")
    @classmethod
    def _belongs_to_the_type(cls, value: Any, info: ValidationInfo) -> Any:
        kind, key = info.data.get("type"), info.field_name or ""
        owners = cls._owners(key)
        if kind is None or not owners:
            return value
        if value is not None and kind not in owners:
            raise ValueError(f'type = "{kind}" does not use this key, which is for {", ".join(owners)}')
        if value is None and (value := cls.KEYS[kind].get(key)) is ...:
            raise ValueError(f'type = "{kind}" needs this key')
        return value

    @classmethod
    def under(cls, table: Mapping[str, Any], overlay: Mapping[str, Any]) -> dict[str, Any]:
        """A layer that chooses another type leaves the old type's keys behind, and a key replaces its synonyms."""
        old = table.get("type", cls.model_fields["type"].default)
        gone = {cls.SYNONYMS.get(name, name) for name in overlay if name not in table}
        if overlay.get("type", old) != old and isinstance(old, str):
            kept = cls.SHARED & cls.KEYS.get(str(overlay["type"]), {}).keys()
            gone |= cls.KEYS.get(old, {}).keys() - kept
        return {name: value for name, value in table.items() if cls.SYNONYMS.get(name, name) not in gone}

    @classmethod
    def _owners(cls, key: str) -> list[str]:
        return [kind for kind, keys in cls.KEYS.items() if key in keys]
