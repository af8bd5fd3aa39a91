"""Settings of the renderer."""

import difflib
from typing import Any, Self, get_args

from pydantic import ConfigDict, Field, ValidationError, model_validator

from prime_rl.configs.base import Section

RAW = "raw"
VLLM_NAMES = {  # of the package's parsers
    "tool_parser": {
        "hermes": "qwen3",
        "qwen3_coder": "qwen3.5",
        "qwen3_xml": "qwen3.5",
        "glm45": "glm",
        "glm47": "glm",
        "deepseek_v3": "deepseek-v3",
    },
    "reasoning_parser": dict.fromkeys(("qwen3", "deepseek_r1", "glm45"), "think"),
}


def renderer_classes() -> dict[str, Any]:
    """The config class of each renderer of the `renderers` package, by its name."""
    import renderers  # only a config with options, or a process that renders, pays for it

    classes = get_args(get_args(renderers.RendererConfig)[0])
    return {name: each for each in classes if (name := each.model_fields["name"].default) != "custom"}


class RendererConfig(Section):
    """How messages become tokens. Its other keys are options of the renderer, such as `enable_thinking`.

    `thinking_retention` is another, and `default` takes `tool_parser` and `reasoning_parser`. It has no tools without
    the first.
    """

    model_config = ConfigDict(extra="allow")

    name: str = Field(
        "default",
        description="`default` is the model's chat template, `raw` sends text as it is, and `auto` picks a renderer "
        "of the `renderers` package. Or name one, such as `qwen3`.",
    )

    @property
    def options(self) -> dict[str, Any]:
        given = {key: value for key, value in (self.model_extra or {}).items() if value is not None}
        return {key: VLLM_NAMES.get(key, {}).get(str(value), value) for key, value in given.items()}

    def for_renderer(self, name: str) -> Any:
        """The options, as the `renderers` package takes them. Raises ValueError if that renderer doesn't."""
        try:
            return renderer_classes()[name](**self.options)
        except ValidationError as error:
            first = error.errors()[0]
            unknown = f"the renderer `{name}` has no such option"
            problem = unknown if first["type"] == "extra_forbidden" else first["msg"].removeprefix("Value error, ")
            raise ValueError(": ".join((*map(str, first["loc"]), problem))) from None

    @model_validator(mode="after")
    def _options_exist(self) -> Self:
        if not self.options:
            return self
        classes = renderer_classes()
        known = {key for each in classes.values() for key in each.model_fields}
        if unknown := self.options.keys() - known:  # `default` would pass anything to the chat template
            nearest = difflib.get_close_matches(min(unknown), known, n=1, cutoff=0)[0]
            raise ValueError(f"{min(unknown)}: unknown key. The nearest valid one is `{nearest}`")
        if self.name in classes and self.name != "auto":
            self.for_renderer(self.name)
        return self
