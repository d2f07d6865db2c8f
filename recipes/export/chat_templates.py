"""The chat templates of an export. Loaders look for them in several files, and each must have the trained ones."""

import json
from pathlib import Path
from typing import Any

from gacc.launcher.io.files import write_atomically
from gacc.recipes.data.corpus import Corpus
from gacc.recipes.data.tokenizers import tokenizer_files
from gacc.recipes.data.tokenizers.tokenizer_files import CONFIG, read_json, templates_by_name
from gacc.recipes.export.tokenizer_settings import update_file

_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")


def write_templates(corpus: Corpus, folder: Path) -> None:
    """Makes every copy of a chat template in `folder` the one that the run has, with the run's variables."""
    defaults = _defaults(corpus.data.template_args, corpus.tokenizer.named_tokens)
    templates = {name: defaults + text for name, text in corpus.tokenizer.chat_templates.items()}
    in_settings = read_json(folder / CONFIG).get("chat_template")
    is_changed = templates != templates_by_name(tokenizer_files.read_templates(folder), in_settings)
    if is_changed:
        _write_jinja_files(templates, folder)
    # A run on plain text, with the model's own tokenizer, leaves the other copies as the source has them.
    if is_changed or corpus.templates_in_use() or corpus.data.tokenizer:
        _update_copy_in_settings(templates, folder)
        _update_processor_files(templates, folder)


def _defaults(variables: dict[str, Any], named_tokens: dict[str, str]) -> str:
    """Jinja that gives each of `data.template_args` its trained value, unless a request sets the variable.

    As in a row of the data, null counts as not set. The lines render as nothing, since chat templates drop the line
    break after a tag.
    """
    lines = []
    for name, value in variables.items():
        if value is None:
            continue
        is_unset = f"{name} is not defined or {name} is none"
        if name in named_tokens:  # The tokenizer passes its own `bos_token` and the like with every request.
            is_unset += f" or {name} == {_literal(named_tokens[name])}"
        lines.append("{% if " + is_unset + " %}{% set " + name + " = " + _literal(value) + " %}{% endif %}\n")
    return "".join(lines)


def _literal(value: Any) -> str:
    """A JSON value in Jinja's syntax, which differs only in how it spells null."""
    if value is None:
        return "none"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if isinstance(value, dict):
        items = [f"{_literal(key)}: {_literal(inner)}" for key, inner in value.items()]
        return "{" + ", ".join(items) + "}"
    return json.dumps(value, ensure_ascii=False)  # Jinja would not join the two escapes that spell an emoji.


def _write_jinja_files(templates: dict[str, str], folder: Path) -> None:
    for path in tokenizer_files.listed(folder, tokenizer_files.TEMPLATES):
        path.unlink()
    for name, text in templates.items():
        write_atomically(folder / tokenizer_files.template_path(name), text)


def _update_copy_in_settings(templates: dict[str, str], folder: Path) -> None:
    in_settings = read_json(folder / CONFIG).get("chat_template")
    if not in_settings or templates_by_name({}, in_settings) == templates:
        return
    if list(templates) == ["default"]:
        update_file(folder / CONFIG, {"chat_template": templates["default"]})
    else:
        named = [{"name": name, "template": text} for name, text in templates.items()]
        update_file(folder / CONFIG, {"chat_template": named})


def _update_processor_files(templates: dict[str, str], folder: Path) -> None:
    if not templates:  # The source's template was written for another tokenizer.
        (folder / "chat_template.json").unlink(missing_ok=True)
    if "default" not in templates:
        return
    for name in _PROCESSOR_FILES:
        if "chat_template" in read_json(folder / name):
            update_file(folder / name, {"chat_template": templates["default"]})
