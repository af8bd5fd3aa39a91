"""A model's tokenizer, and the text of each of its tokens."""

import codecs
import inspect
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.models.folder import model_folder, read_settings, text_config

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer
else:
    Tokenizer = Any  # transformers is imported only when a tokenizer is loaded

TOKENIZER_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "tekken.json"),
    *("*.model", "*.tiktoken", "chat_template.*", "additional_chat_templates/*"),
)


def load_tokenizer(model: ModelConfig) -> Tokenizer:
    """tokenizer.json decides how text is split, where there is one and the model brings no tokenizer code of its own.

    AutoTokenizer would keep only its vocabulary, and take the steps around it from a class that many models share.
    It also imports torch: seconds of start-up, for a process that has no tensors.
    """
    import transformers

    folder = model_folder(model.name)
    has_code = model.trust_remote_code and "auto_map" in read_settings(folder / "tokenizer_config.json")
    try:
        if has_code or not (folder / "tokenizer.json").is_file():
            name = str(folder) if Path(model.name).expanduser() == folder else model.name  # the hub also has the code
            return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=model.trust_remote_code)
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(str(folder))
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise UserError(f"Can't load the tokenizer of {model.name}: {error}") from error
    _name_special_tokens(tokenizer, folder)
    return tokenizer


def _name_special_tokens(tokenizer: Tokenizer, folder: Path) -> None:
    """Older models leave `eos_token` and its kind to the defaults of their tokenizer's class."""
    named = read_settings(folder / "tokenizer_config.json") | read_settings(folder / "special_tokens_map.json")
    kind = _tokenizer_class(named.get("tokenizer_class"), folder)
    for role, parameter in inspect.signature(kind.__init__).parameters.items():
        is_default = (
            role in tokenizer.SPECIAL_TOKENS_ATTRIBUTES and role not in named and isinstance(parameter.default, str)
        )
        if is_default and tokenizer.backend_tokenizer.token_to_id(parameter.default) is not None:
            tokenizer.add_special_tokens({role: parameter.default})


def _tokenizer_class(name: str | None, folder: Path) -> Any:
    import transformers

    config = read_settings(folder / "config.json")
    if not (name := name or config.get("tokenizer_class")):
        from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES  # slow, and seldom needed

        name = TOKENIZER_MAPPING_NAMES.get(config.get("model_type")) or ""
    return getattr(transformers, name.removesuffix("Fast") or "PreTrainedTokenizerFast", object)


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """With no tokens added around it. For a short text, transformers' wrapper takes longer than the work itself."""
    backend = tokenizer.backend_tokenizer if type(tokenizer).__name__ == "TokenizersBackend" else None
    if backend is None or backend.truncation or backend.padding:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return backend.encode(text, add_special_tokens=False).ids


def source_folder(tokenizer: Tokenizer) -> Path | None:
    """Where it was loaded from, unless it was made in memory."""
    return model_folder(tokenizer.name_or_path) if tokenizer.name_or_path else None


def named_end_tokens(tokenizer: Tokenizer) -> list[int]:
    """The tokenizer's own, and those at which transformers would end a generation."""
    named: list[Any] = []
    if folder := source_folder(tokenizer):
        ids = (read_settings(folder / "generation_config.json") or text_config(folder)).get("eos_token_id")
        named = ids if isinstance(ids, list) else [ids]
    return [token for token in (tokenizer.eos_token_id, *named) if token in range(len(tokenizer))]


def save_tokenizer(tokenizer: Tokenizer, destination: Path) -> None:
    """Copy the model's own files. Only a tokenizer that was made or extended in memory is written anew."""
    source = source_folder(tokenizer)
    if source is None or not _is_as_loaded(tokenizer, source):
        tokenizer.save_pretrained(destination)
        return
    for path in {path for pattern in TOKENIZER_FILES for path in source.glob(pattern) if path.is_file()}:
        copy = destination / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    if not type(tokenizer).__module__.startswith("transformers."):
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(tokenizer, destination)


def _is_as_loaded(tokenizer: Tokenizer, source: Path) -> bool:
    if not type(tokenizer).__module__.startswith("transformers."):  # loading it again would run the model's code
        return True
    loaded = load_tokenizer(ModelConfig(name=str(source)))
    ours, theirs = ((len(each), each.chat_template, each.special_tokens_map) for each in (tokenizer, loaded))
    return ours == theirs


BYTE = re.compile(r"<0x([89A-F][0-9A-F])>")  # as SentencePiece names its tokens of one byte
# A byte-level vocabulary spells each byte that is visible in Latin-1 as itself, and the others from U+0100 on.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_UNSEEN = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + at): byte for at, byte in enumerate(_UNSEEN)}
_ESCAPES = {0xDC00 + byte: f"<0x{byte:02X}>" for byte in range(128, 256)}  # for what "surrogateescape" leaves


class TokenTexts(dict[int, str]):
    """The text of each id, decoded when it is first looked up."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Many tokenizers drop the space that the first token of a text begins with, so each is decoded after another.
        self._lead = encode(tokenizer, "a")
        self._skipped = len(tokenizer.decode(self._lead))

    def __missing__(self, token: int) -> str:
        text = str(self._tokenizer.decode([*self._lead, token], clean_up_tokenization_spaces=False))[self._skipped :]
        if "\ufffd" in text:
            text = str(self._tokenizer.convert_ids_to_tokens(token))
            if not BYTE.fullmatch(text) and set(text) <= _BYTES.keys():
                text = bytes(map(_BYTES.__getitem__, text)).decode(errors="surrogateescape").translate(_ESCAPES)
        return self.setdefault(token, text)


def as_characters(texts: Iterable[str]) -> list[str]:
    """The texts of successive tokens, with each split character whole in the token that completes it.

    Bytes that make no character stay as they are.
    """
    decoder, shown = codecs.getincrementaldecoder("utf-8")("surrogateescape"), list[str]()
    for text in texts:
        content = BYTE.sub(lambda match: chr(0xDC00 + int(match[1], 16)), text).encode(errors="surrogateescape")
        if shown and not BYTE.match(text):  # it can't complete what the last token began
            shown[-1] += decoder.decode(b"", final=True)
        shown.append(decoder.decode(content))
    if shown:
        shown[-1] += decoder.decode(b"", final=True)
    return [text.translate(_ESCAPES) for text in shown]
