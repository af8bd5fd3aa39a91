"""Messages to tokens, and tokens back to a message. Fine-tuning and RL both go through here."""

import copy
import json
import logging
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
import renderers
from jinja2 import TemplateError
from renderers.base import MODEL_RENDERER_MAP
from renderers.parsers import get_tool_parser

from prime_rl.configs.renderer import RAW, RendererConfig, renderer_classes
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.models.folder import origin
from prime_rl.models.proof import LeftOut, Proof
from prime_rl.models.reasoning import ANSWER, CLOSE, OPEN, QUESTION, REPLY, ReasoningFormat
from prime_rl.models.template import CALL, ChatTemplate, RawText
from prime_rl.models.tokenizer import Tokenizer, encode, load_tokenizer, named_end_tokens, source_folder

logger = logging.getLogger(__name__)


class GrowingText:
    """Gives exactly what `encode` gives, and encodes only the pieces that the text before did not have.

    A tokenizer first cuts a text at its added tokens, and merges nothing across them. So a piece that begins with an
    end token has the same ids alone as in the whole.
    """

    def __init__(self, tokenizer: Tokenizer, end_token_ids: Collection[int]) -> None:
        self.tokenizer = tokenizer
        marks = "|".join(map(re.escape, _always_cut_before(tokenizer, end_token_ids)))
        self._cuts = re.compile(f"(?={marks})") if marks else None
        self._known: dict[str, list[int]] = {}

    def encode(self, text: str) -> list[int]:
        pieces = self._cuts.split(text) if self._cuts else [text]
        self._known = {piece: self._known.get(piece) or encode(self.tokenizer, piece) for piece in pieces}
        return list(chain.from_iterable(self._known[piece] for piece in pieces))


def _always_cut_before(tokenizer: Tokenizer, token_ids: Collection[int]) -> list[str]:
    """The text of each of these tokens that the tokenizer finds wherever it stands, whatever is around it."""
    if type(tokenizer).__name__ != "TokenizersBackend" or tokenizer.split_special_tokens:
        return []
    added = tokenizer.added_tokens_decoder
    if any("<" in each.content[1:] or each.lstrip or each.single_word for each in added.values()):
        return []  # one of them could reach across a cut
    tokens = (added[token] for token in token_ids if token in added)
    return [each.content for each in tokens if each.content.startswith("<") and not each.normalized]


Messages = Sequence[Any]  # in the standard form of `tasks/messages.py`
Tools = Sequence[Any] | None
KEY = "`orchestrator.renderer.name` (in `sft`, `renderer.name`)"
GENERAL_RENDERERS = ("default", "auto", RAW)
RECENT_VARIABLES = 64
OPENER_TOKENS = 32  # enough of a prompt's end to hold an opener that is spelled in characters
REFUSALS = (TemplateError, TypeError, ValueError)  # what a template or a renderer raises for messages it can't write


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
        if self.name == "default" and not self.tokenizer.chat_template:
            raise UserError(
                f"The model {self._origin or self.tokenizer.name_or_path} has no chat template. Put a "
                f'chat_template.jinja in its folder, or set {KEY}, which is "{RAW}" for text that needs none.'
            )
        self._config, self._variants = renderer, lru_cache(RECENT_VARIABLES)(self._variant)
        try:
            self._configure({})
        except (ValueError, AssertionError) as error:  # a renderer asserts that the tokenizer has its tokens
            advice = f"Change {KEY}{', or its options' if renderer.options else ''}."
            raise UserError(f"The renderer {self.name!r} doesn't suit this model: {error}. {advice}") from error
        known, of_template = self._renderer.get_stop_token_ids(), self._template.end_tokens() if self._template else []
        self.stop_token_ids = list(dict.fromkeys([*known, *named_end_tokens(self.tokenizer), *of_template]))
        self._unknown_to_renderer = set(self.stop_token_ids) - set(known)
        self._added = self.tokenizer.added_tokens_decoder
        self._encode: Callable[[str], list[int]] = partial(encode, self.tokenizer)
        if turn_by_turn:
            self._encode = GrowingText(self.tokenizer, self.stop_token_ids).encode

    def given(self, variables: dict[str, Any]) -> "Chat":
        """The same, with a row's variables for the chat template. Raises ValueError for one that has no effect."""
        return self._variants(json.dumps(variables, default=str)) if variables else self

    @contextmanager
    def blaming(self, place: str) -> Iterator[None]:
        """Turn the renderer's refusal of a conversation into an error that names its place."""
        try:
            yield
        except LeftOut as error:
            where = f"{place}, message {error.number}" if error.number else place
            raise UserError(
                f"{where}: the renderer `{self.name}` would leave out {error.part}. {error.advice}, or change {KEY}."
            ) from None
        except REFUSALS as error:
            raise UserError(f"{place}: the renderer `{self.name}` refuses it: {error}") from error

    def require_whole(self, messages: Messages, tools: Tools) -> None:
        """Prove a prompt or a demonstration that the user wrote. Call it within `blaming`."""
        if self.name != RAW and (marker := self._marker_in(messages)):
            raise ValueError(
                f"the text already has the chat template's marker {marker!r}, and would be wrapped a second time. "
                f'Give the question alone, or set {KEY} to "{RAW}" to send each text as it is.'
            )
        self.proof.require(messages, tools)

    def require_tools(self) -> None:
        """Raise UserError unless an environment's tools can be shown, called and answered."""
        if not getattr(self._renderer, "supports_tools", True):
            own = f" That of {self._origin} is {self._own_renderer}." if self._own_renderer else ""
            raise UserError(
                f"The environment has tools, and the renderer `{self.name}` has none. "
                f"Set `orchestrator.renderer.name` to your model's: {', '.join(model_renderers())}.{own}"
            )
        tool = {"type": "function", "function": {"name": "f", "description": "Some text.", "parameters": {}}}
        call = CALL["tool_calls"][0] | ({} if self._template else {"id": "functions.f:0"})
        result = {"role": "tool", "content": "1", "name": "f", "tool_call_id": call["id"]}
        with self.blaming("The environment has tools"):
            self.proof.require([QUESTION, CALL | {"tool_calls": [call]}, result], [tool])
        if self._parser_lacks_tags:
            raise UserError(
                f"The environment has tools, and the `tool_parser` {self._config.options['tool_parser']!r} would never "
                f"find a call, since this model has no tokens for its tags. Choose another, or set {KEY}."
            )

    def render(self, messages: Messages, tools: Tools = None) -> list[int]:
        """The prompt for the assistant's next turn."""
        return self._ids(self._with_reasoning_fields(messages), tools, True)

    def render_system(self, text: str) -> list[int]:
        """A system message alone, to stand before the tokens of a whole conversation."""
        with self.blaming("A hint"):
            ids = self._ids([{"role": "system", "content": text}], None, False)
            if ids == self._ids([{"role": "system", "content": f"{text} a b"}], None, False):
                raise ValueError("it writes nothing for a system message alone")
        return ids

    def before(self, opening: list[int], token_ids: Sequence[int] | np.ndarray) -> list[int]:
        """What replaces the first of `token_ids` so that `opening` comes before them, with no second BOS."""
        first = int(token_ids[0])
        return opening if first == opening[0] == self.tokenizer.bos_token_id and self._bos_leads else [*opening, first]

    @cached_property
    def _bos_leads(self) -> bool:
        """Whether BOS begins only a whole conversation. In some templates it is the mark that begins each message."""
        return self._ids([QUESTION, REPLY, QUESTION], None, True).count(self.tokenizer.bos_token_id) == 1

    def try_render(self, messages: Messages, tools: Tools) -> None:
        """Have a chat template write a finished conversation, for its refusals alone. Nothing is tokenised."""
        if self._template:
            self._template.write(self._with_reasoning_fields(messages), tools, False)

    def render_turn(self, messages: Messages, tools: Tools = None) -> tuple[list[int], list[int]]:
        """The prompt for the last message, and what a model writes after that prompt to give it and stop.

        What follows the end token, such as a newline or a second end token, is the template's and never sampled.
        """
        prompt_ids, answer = self._turn(messages, tools)
        if not (ends := [index for index, token in enumerate(answer) if token in self.stop_token_ids]):
            return prompt_ids, [*answer, self._missing_end("tool_calls" in messages[-1])]
        while len(ends) > 1 and not self.decode(answer[ends[-2] + 1 : ends[-1]]).strip():
            ends.pop()
        return prompt_ids, answer[: ends[-1] + 1]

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
        if not self._template:
            return self._renderer.parse_response(token_ids[:end], prompt_ids=prompt_ids, tools=tools or None)
        # The package's parser sees that a prompt has opened the reasoning only after ChatML's header.
        opening = encode(self.tokenizer, self._opening(prompt_ids or []))
        parsed = self._renderer.parse_response(token_ids[:end], prompt_ids=opening, tools=tools or None)
        if self._reasoning().has_think_tags or parsed.tool_calls:
            return parsed
        if not (text := self.text(token_ids, prompt_ids)).startswith(OPEN):
            return replace(parsed, content=text)
        thought, closed, answer = text.removeprefix(OPEN).partition(CLOSE)
        return replace(parsed, content=answer, reasoning_content=thought, reasoning_complete=bool(closed))

    def text(self, token_ids: list[int], prompt_ids: list[int] | None = None) -> str:
        """A whole reply, with its reasoning in think tags. If the prompt opened that, the text begins with the tag.

        Of the special tokens it keeps only tags that come in pairs, such as `<tool_call>` and `</tool_call>`.
        """
        reasoning, (hidden, framing) = self._reasoning(), self._unshown()
        text = self.tokenizer.decode([token for token in token_ids if token not in hidden])
        if not text.lstrip().startswith(reasoning.opener):
            text = self._opening(prompt_ids or []) + text
        text = reasoning.with_think_tags(text)
        for mark in framing:
            text = text.replace(mark, "")
        return text

    def decode(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)

    @cached_property
    def _parser_lacks_tags(self) -> bool:
        """A `tool_parser` finds its tags by their token ids, and without them takes every call for plain text."""
        parser, added = self._config.options.get("tool_parser"), list(self._added)
        return bool(parser) and get_tool_parser(parser, self.tokenizer).extract(added) == (added, [])

    def _configure(self, variables: dict[str, Any]) -> None:
        """Set up all that depends on the template's variables. What takes a rendering is found when needed."""
        tokenizer = self.tokenizer
        if self._origin:  # some renderers tell the sizes of a family apart by this name
            tokenizer = copy.copy(tokenizer)
            tokenizer.name_or_path = self._origin
        self._template: ChatTemplate | RawText | None = None
        if self.name in GENERAL_RENDERERS:
            settings = self._config.for_renderer("default")
            variables = (settings.model_extra or {}) | variables
            if self.name == RAW and variables:
                raise ValueError(f"it has no chat template to read `{min(variables)}`")
            self._template = RawText(tokenizer) if self.name == RAW else ChatTemplate(self.tokenizer, variables)
        else:
            filled = {name: value for name, value in variables.items() if value not in ("", [], {})}
            settings = self._config.model_copy(update=filled).for_renderer(self.name)
        self._renderer, self.proof = renderers.create_renderer(tokenizer, settings), Proof(self._written)
        self._reasoning, self._markers = cache(self._find_reasoning), cache(self._find_markers)
        self._unshown, self._missing_end = cache(self._find_unshown), cache(self._find_missing_end)

    def _variant(self, variables: str) -> "Chat":
        variant = copy.copy(self)
        variant._configure(json.loads(variables))
        return variant

    def _turn(self, messages: Messages, tools: Tools) -> tuple[list[int], list[int]]:
        *history, answer = self._with_reasoning_fields(messages)
        prompt_ids, reasoning, thought = self._ids(history, tools, True), self._reasoning(), ""
        if reasoning.writes or reasoning.strips or self._opening(prompt_ids):
            if answer["content"].lstrip().startswith(OPEN) and CLOSE not in answer["content"]:
                raise ValueError(f"an answer opens its reasoning with {OPEN}, and never closes it")
            thought, answer = ("", answer) if reasoning.writes else reasoning.detached(answer)
        whole_ids = self._ids([*history, answer], tools, False)
        if whole_ids[: len(prompt_ids)] == prompt_ids and not thought:
            return prompt_ids, whole_ids[len(prompt_ids) :]
        # Also where a token spans the boundary, which it can't when the model is prompted.
        text = reasoning.continuation(self.decode(prompt_ids), self.decode(whole_ids), thought)
        if text is not None:
            return prompt_ids, encode(self.tokenizer, text)
        # An answer changes how some templates write the history: gpt-oss's drops its reasoning, and Mistral's the
        # system message. The answer itself is the same after any history.
        if history != [QUESTION]:
            short_prompt_ids, answer_ids = self._turn([QUESTION, messages[-1]], None)
            if short_prompt_ids[-1] == prompt_ids[-1]:
                return prompt_ids, answer_ids
        raise ValueError("it does not write the answer after its own prompt, which is what a model is given")

    def _ids(self, messages: Messages, tools: Tools, prompts: bool) -> list[int]:
        if self._template:
            return self._encode(self._template.write(messages, tools, prompts))
        return self._renderer.render_ids(list(messages), tools=tools or None, add_generation_prompt=prompts)

    def _find_missing_end(self, after_a_call: bool) -> int:
        """The end token for a template that writes none. GLM's models end a turn by beginning the next role's."""
        answer, then = (CALL, {"role": "tool", "content": "1"}) if after_a_call else (REPLY, QUESTION)
        following = encode(self.tokenizer, self._sample([QUESTION, answer, then], True).partition(ANSWER)[2])
        ends = [token for token in following if token in self.stop_token_ids] or self.stop_token_ids
        if not ends:
            raise ValueError("neither it nor the model names an end token, so the model could not learn to stop")
        return ends[0]

    def _sample(self, messages: Messages, prompts: bool) -> str:
        """The text for messages of our own. Empty if the renderer insists on others, with any exception."""
        try:
            if self._template:
                return self._template.write(messages, None, prompts)
            return self.decode(self._ids(messages, None, prompts))
        except Exception:
            return ""

    def _written(self, messages: Messages, tools: Tools, is_learned: bool) -> str | None:
        parts = self.render_turn(messages, tools) if is_learned else [self.render(messages, tools)]
        if not self._template and any(self.tokenizer.unk_token_id in part for part in parts):
            return None
        return "".join(map(self.decode, parts))

    def _with_reasoning_fields(self, messages: Messages) -> Messages:
        """Move reasoning from between think tags to where the template looks for it, if it does."""
        inline = {n for n, each in enumerate(messages) if each["role"] == "assistant" and CLOSE in each["content"]}
        if not inline or not (reasoning := self._reasoning()).writes:
            return messages
        return [reasoning.as_a_field(each) if n in inline else each for n, each in enumerate(messages)]

    def _opening(self, prompt_ids: list[int]) -> str:
        return self._reasoning().opening(self.decode(prompt_ids[-OPENER_TOKENS:]))

    def _find_reasoning(self) -> ReasoningFormat:
        def finished(answer: dict[str, Any]) -> str:
            return self._sample([QUESTION, REPLY | answer], False)

        return ReasoningFormat.of(self._sample([QUESTION], True), finished)

    def _find_unshown(self) -> tuple[set[int], list[str]]:
        """The tokens that a reply's text lacks, and the texts of those that go once its reasoning has been found."""
        reasoning, texts = self._reasoning(), {each.content for each in self._added.values()}
        closers = ((text, end) for text in texts for end in (f"{text[0]}/{text[1:]}", f"<{text[2:-1]}|>"))  # or Gemma's
        pairs = {tag for pair in closers if pair[1] in texts for tag in pair}
        shown = pairs - {self.tokenizer.bos_token, self.tokenizer.eos_token} | {OPEN, CLOSE}
        special = {n: each.content for n, each in self._added.items() if each.special and each.content not in shown}
        marks = reasoning.opener + reasoning.closer + reasoning.lead
        framing = {token: text for token, text in special.items() if text in marks}
        return special.keys() - framing.keys() | set(self.stop_token_ids) - framing.keys(), list(framing.values())

    def _find_markers(self) -> re.Pattern[str]:
        """Finds a text that begins with one of the template's tokens, or has its prompt for the assistant."""
        before, _, after = self._sample([QUESTION], True).partition(QUESTION["content"])
        after = after.partition(self._reasoning().opener)[0].removesuffix(CLOSE).strip()
        tokens = [each.content for each in self._added.values() if len(each.content.strip()) > 2]
        patterns = [rf"\A\s*{re.escape(token)}" for token in tokens if token in before + after]
        if (last := max((after.rfind(token) for token in tokens), default=-1)) >= 0:
            patterns.append(re.escape(after[last:]))
        elif after:
            patterns.append(rf"{re.escape(after)}\s*\Z")
        return re.compile("|".join(patterns) or "(?!)")

    def _marker_in(self, messages: Messages) -> str | None:
        found = (self._markers().search(each["content"]) for each in messages if each["role"] == "user")
        return next((match[0].strip() for match in found if match), None)


def _listed(model: str | None) -> tuple[str | None, str | None]:
    """The hub id as the `renderers` package spells it, and its renderer there. The hub ignores case."""
    matches = (entry for entry in MODEL_RENDERER_MAP.items() if model and entry[0].lower() == model.lower())
    return next(matches, (model, None))
