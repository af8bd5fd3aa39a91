"""The base of every config table, and of one whose `type` decides its keys."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from prime_rl.configs.tree import plain_type


class Section(BaseModel):
    """A TOML table. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())

    @field_validator("*", mode="before")
    @classmethod
    def _booleans(cls, value: Any, info: ValidationInfo) -> Any:
        """`true` and `false` switch an optional table, since TOML has no null. They are never numbers."""
        if isinstance(value, bool) and info.field_name:
            annotation = cls.model_fields[info.field_name].annotation
            kinds = get_args(annotation) or (annotation,)
            if type(None) in kinds and isinstance(kinds[0], type) and issubclass(kinds[0], Section):
                return {} if value else None
            if {int, float} & set(map(plain_type, kinds)):
                raise ValueError(f"expected a number, not {str(value).lower()}")
        return value


def without_none(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value is not None}


# A table whose keys are checked elsewhere. As in any other, `None` unsets a key: TOML could not store it.
OpenTable = Annotated[dict[str, Any], AfterValidator(without_none)]


class Settings(Section, BaseSettings):
    """The top of a command's config."""

    model_config = SettingsConfigDict(extra="forbid", case_sensitive=True)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return (init_settings,)  # files and flags alone decide: a stray SEED in the environment must not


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
