"""What `data.chat_template` names: the shipped `chatml`, a Jinja file, or the template of another model."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tokenizers import AddedToken

from gacc.launcher.errors import InputError
from gacc.recipes.data.formats import decoding
from gacc.recipes.data.tokenizers import loading
from gacc.recipes.data.tokenizers.tokenizer import Tokenizer
from gacc.recipes.hub import hub

KEY = "data.chat_template"
CHATML = "chatml"
MAX_TEMPLATE_BYTES = 1 << 20
_FILE_ENDINGS = (".jinja", ".jinja2", ".j2", ".txt")
_ROLES = ("system", "user", "assistant", "tool")


class Choice(NamedTuple):
    templates: dict[str, str]
    """By name, of which the usual one is `default`."""
    tokens: Sequence[AddedToken] = ()
    """The tokens that the templates write. The run's tokenizer is given those that it lacks."""


def chosen(name: str, tokenizer: Tokenizer, run_dir: Path | None) -> Choice:
    path = hub.local(name, KEY, run_dir)
    if name == CHATML and not path.is_file():
        return _chatml(tokenizer)
    is_hub_name = name.count("/") == 1 and not path.exists() and path.suffix not in _FILE_ENDINGS
    if is_hub_name or path.is_dir():
        return _of_model(name, run_dir)
    return Choice({"default": _read(path)})


def _chatml(tokenizer: Tokenizer) -> Choice:
    source = Path(__file__).with_name("chatml.jinja").read_text(encoding="utf-8")
    first = tokenizer.backend.decode(tokenizer.frame[0], skip_special_tokens=False)
    if first and first == tokenizer.named_tokens.get("bos_token"):  # The model expects it before every text.
        source = "{{- bos_token -}}\n" + source
    tokens = [AddedToken(text, special=True, normalized=False) for text in ("<|im_start|>", "<|im_end|>")]
    return Choice({"default": source}, tokens)


def _of_model(name: str, run_dir: Path | None) -> Choice:
    other = loading.load(name, KEY, run_dir)
    templates = other.chat_templates
    if "default" not in templates:
        raise InputError(f"{KEY}={name} has no chat template. Name an instruction-tuned model, a Jinja file or chatml.")
    source = "\n".join(templates.values())

    def is_written(text: str) -> bool:
        """A role's token may be put together in the template, as in '<|' + role + '|>'."""
        pieces = next((text.split(role) for role in _ROLES if role in text), [text])
        return bool(text.strip()) and all(piece in source for piece in pieces)

    added = other.backend.get_added_tokens_decoder()
    return Choice(templates, [token for _, token in sorted(added.items()) if is_written(token.content)])


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEMPLATE_BYTES or not path.is_file():
            raise InputError(f"{KEY}={path} is no file of at most {MAX_TEMPLATE_BYTES:,} bytes.")
        return "".join(decoding.texts(path, lambda _: None))
    except OSError as error:
        raise InputError(
            f"{KEY}={path} cannot be read: {error.strerror}. Name a Jinja file, another model or chatml."
        ) from None
