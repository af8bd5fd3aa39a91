"""Messages to tokens, and tokens back to a message. Fine-tuning and RL both go through here."""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import renderers
from renderers.base import MODEL_RENDERER_MAP

from prime_rl.configs.renderer import RendererConfig, renderer_classes
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.models.folder import origin
from prime_rl.models.growing_text import GrowingText
from prime_rl.models.tokenizer import Tokenizer, encode, load_tokenizer, named_end_tokens, source_folder

logger = logging.getLogger(__name__)

Messages = Sequence[Any]  # each has a `role` and a `content`, as in OpenAI's API
Tools = Sequence[Any] | None
KEY = "`orchestrator.renderer.name` (in `sft`, `renderer.name`)"
GENERAL_RENDERERS = ("default", "auto")


def model_renderers() -> list[str]:
    """The renderers that were each written for one family of models. Their tools need no `tool_parser`."""
    return sorted(renderer_classes().keys() - GENERAL_RENDERERS)


def check_renderer(renderer: RendererConfig) -> None:
    """As much as can be checked without the model."""
    choices = [*GENERAL_RENDERERS, *model_renderers()]
    if renderer.name not in choices:
        raise UserError(f"There is no renderer {renderer.name!r}. Set {KEY} to one of: {', '.join(choices)}.")


class Chat:
    """A model's way to write and read messages. `name` is the renderer in use, which is never `auto`.

    `turn_by_turn` gives the same tokens, and sooner for a caller that renders one conversation's turns in a row.
    """

    def __init__(self, model: ModelConfig | Tokenizer, renderer: RendererConfig, *, turn_by_turn: bool = False) -> None:
        check_renderer(renderer)
        self.tokenizer = load_tokenizer(model) if isinstance(model, ModelConfig) else model
        folder = source_folder(self.tokenizer)
        self._origin, self._own_renderer = _listed(origin(folder) if folder else None)
        self.name = renderer.name if renderer.name != "auto" else self._own_renderer or "default"
        if renderer.name == "auto":
            logger.info("The renderer `auto` is `%s` for %s.", self.name, self._origin or "a model of unknown origin")
        elif self._own_renderer and self.name not in ("default", self._own_renderer):
            logger.warning("The renderer is `%s`, and that of %s is `%s`.", self.name, self._origin, self._own_renderer)
        self._renderer = self._create_renderer(renderer)
        known = self._renderer.get_stop_token_ids()
        self.stop_token_ids = list(dict.fromkeys([*known, *named_end_tokens(self.tokenizer), *self._end_of_turn()]))
        self._unknown_to_renderer = set(self.stop_token_ids) - set(known)
        self._encode: Callable[[str], list[int]] = partial(encode, self.tokenizer)
        if turn_by_turn:
            self._encode = GrowingText(self.tokenizer, self.stop_token_ids).encode

    def require_tools(self) -> None:
        if not getattr(self._renderer, "supports_tools", True):
            own = f" That of {self._origin} is {self._own_renderer}." if self._own_renderer else ""
            raise UserError(
                f"The environment has tools, and the renderer `{self.name}` has none. "
                f"Set `orchestrator.renderer.name` to your model's: {', '.join(model_renderers())}.{own}"
            )

    def render(self, messages: Messages, tools: Tools = None) -> list[int]:
        """The prompt for the assistant's next turn."""
        return self._render(messages, tools, add_generation_prompt=True)

    def render_finished(self, messages: Messages, tools: Tools = None) -> list[int]:
        """The messages alone, with no prompt for a further turn."""
        return self._render(messages, tools, add_generation_prompt=False)

    def bridge(
        self,
        previous_prompt_ids: list[int],
        previous_completion_ids: list[int],
        new_messages: Messages,
        tools: Tools = None,
    ) -> list[int] | None:
        """The next prompt, with the last turn's tokens kept as they were sampled, if the renderer can do that."""
        bridged = self._renderer.bridge_to_next_turn(
            previous_prompt_ids, previous_completion_ids, list(new_messages), tools=tools or None
        )
        return None if bridged is None else bridged.token_ids

    def parse(
        self, token_ids: list[int], prompt_ids: list[int] | None = None, tools: Tools = None
    ) -> renderers.ParsedResponse:
        """What the model wrote, up to its end token. `tool_calls` has the malformed ones too, each with its status."""
        end = next((index for index, token in enumerate(token_ids) if token in self._unknown_to_renderer), None)
        return self._renderer.parse_response(token_ids[:end], prompt_ids=prompt_ids, tools=tools or None)

    def _render(self, messages: Messages, tools: Tools, *, add_generation_prompt: bool) -> list[int]:
        if self.name == "default" and not tools and not any(message.get("tool_calls") for message in messages):
            text = self.tokenizer.apply_chat_template(
                list(messages), add_generation_prompt=add_generation_prompt, tokenize=False, **self._variables
            )
            return self._encode(text)  # what the renderer would give, sooner
        return self._renderer.render_ids(
            list(messages), tools=tools or None, add_generation_prompt=add_generation_prompt
        )

    def _create_renderer(self, config: RendererConfig) -> Any:
        tokenizer = self.tokenizer
        if self.name == "default" and not tokenizer.chat_template:
            raise UserError(
                f"The model {self._origin or tokenizer.name_or_path} has no chat template. "
                f"Put a chat_template.jinja in its folder, or set {KEY}."
            )
        if self._origin:  # some renderers tell the sizes of a family apart by this name
            tokenizer = copy.copy(tokenizer)
            tokenizer.name_or_path = self._origin
        try:
            settings = config.for_renderer(self.name)
            self._variables = settings.model_extra or {}  # of the chat template; only `default` has any
            if unread := [name for name in self._variables if name not in str(tokenizer.chat_template)]:
                raise ValueError(f"its chat template never reads `{unread[0]}`")
            return renderers.create_renderer(tokenizer, settings)
        except (ValueError, AssertionError) as error:  # a renderer asserts that the tokenizer has its tokens
            advice = f"Change {KEY}{', or its options' if config.options else ''}."
            raise UserError(f"The renderer {self.name!r} doesn't suit this model: {error}. {advice}") from error

    def _end_of_turn(self) -> list[int]:
        """The special token with which the chat template closes an answer, which no other file may name."""
        if self.name != "default":
            return []
        answer = "the answer"
        messages = [{"role": "user", "content": "a question"}, {"role": "assistant", "content": answer}]
        try:
            _, found, after = self.tokenizer.apply_chat_template(messages, tokenize=False).rpartition(answer)
        except Exception:  # a template may insist on other messages, and raise whatever it likes
            return []
        added = self.tokenizer.added_tokens_decoder.items()
        return [token for token, text in added if found and text.special and after.lstrip().startswith(text.content)]


def _listed(model: str | None) -> tuple[str | None, str | None]:
    """The hub id as the `renderers` package spells it, and its renderer there. The hub ignores case."""
    matches = (entry for entry in MODEL_RENDERER_MAP.items() if model and entry[0].lower() == model.lower())
    return next(matches, (model, None))
