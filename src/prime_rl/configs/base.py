"""The base of every config table."""

from typing import Annotated, Any, get_args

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
