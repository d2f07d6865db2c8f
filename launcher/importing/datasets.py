"""Another trainer's datasets, as `data.path` or `data.mix`."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gacc.launcher.importing.recipe import Recipe
from gacc.launcher.importing.settings import Settings
from gacc.launcher.io.files import expanded

CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
"""The fields in which gacc finds a conversation by itself."""
_TURN_NAMES = {"role", "from", "content", "value", "system", "user", "human", "assistant", "gpt", "model", "tool"}
_TURN_NAMES |= {"observation", "function_call"}
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"}


@dataclass
class Dataset:
    name: str
    path: str
    text_field: str | None = None
    weight: float | str = "size"
    ignored: Sequence[str] = ()
    """Fields that the other trainer does not read."""


def locate(name: str, config: Path) -> Path | None:
    """A file that a config names. Its trainer looks in the working directory, which is often above the config's."""
    named = expanded(name)
    places = [named, *(folder / named for folder in config.absolute().parents)]
    found = next(filter(os.path.exists, places), None)
    if found and found.is_relative_to(Path.cwd()):
        return found.relative_to(Path.cwd())
    return found


def on_hub(name: str, subset: str | None, split: str | None) -> str:
    return f"hf:{name}" + (f":{subset}" if subset else "") + (f"@{split}" if split else "")


def are_usual_in_turns(names: Sequence[object]) -> bool:
    """Whether gacc reads these names of roles, and of a turn's fields, by itself."""
    return all(str(name) in _TURN_NAMES for name in names)


def keeps_roles(names_by_role: Mapping[str, object]) -> bool:
    """Whether each name means the role to gacc that it means in the config."""
    for role, names in names_by_role.items():
        for name in names if isinstance(names, list) else [names]:
            if name and _ROLES.get(str(name), name) != role:
                return False
    return True


def write(datasets: Sequence[Dataset], key: str, recipe: Recipe) -> None:
    """Several datasets are concatenated there, so here each has the share that its size gives it."""
    if not datasets:
        recipe.differs(key, "the config names no training data, so set data.path")
    elif len(datasets) == 1:
        recipe.set("data.path", datasets[0].path)
        recipe.set("data.text_field", datasets[0].text_field)
        recipe.set("data.ignore_fields", list(datasets[0].ignored))
    else:
        names: list[str] = []
        for number, dataset in enumerate(datasets, start=1):
            name = re.sub(r"[^\w-]", "_", dataset.name, flags=re.ASCII)[:48]
            names.append(f"{name}_{number}" if name in names or not name else name)
            recipe.set(f"data.mix.{names[-1]}.path", dataset.path)
            recipe.set(f"data.mix.{names[-1]}.text_field", dataset.text_field)
            recipe.set(f"data.mix.{names[-1]}.ignore_fields", list(dataset.ignored))
            recipe.set(f"data.mix.{names[-1]}.weight", dataset.weight)


def write_evaluation(datasets: Sequence[Dataset], settings: Settings, recipe: Recipe) -> None:
    """With neither `eval_dataset` nor `val_size`, those trainers hold out nothing."""
    held_out = settings.number("val_size") or 0
    sources = sum(key.startswith("data.mix.") and key.endswith(".path") for key in recipe.values)
    if datasets:
        recipe.set("data.eval_path", datasets[0].path)
        if sources:  # Each would still hold out some of its own rows.
            recipe.set("data.holdout", 0)
        if len(datasets) > 1:
            recipe.differs(settings.name("eval_dataset"), f"only {datasets[0].name} is evaluated")
        if datasets[0].text_field != recipe.values.get("data.text_field"):
            field = recipe.values.get("data.text_field", "text" if recipe.base == "hf" else "messages")
            recipe.differs(settings.name("eval_dataset"), f"in {datasets[0].name}, rename the text's field to {field}")
        return
    if held_out >= 1 and sources:
        recipe.differs(settings.name("val_size"), "each dataset gives an equal part of the held-out rows")
        held_out = max(held_out // sources, 1)
    recipe.set("data.holdout", held_out if held_out < 1 else int(held_out))


def own_template(name: str, key: str, recipe: Recipe) -> None:
    """For a chat template of the other trainer's, which it knows by name."""
    if name == "chatml":
        recipe.set("data.chat_template", name)
    else:
        instead = f"the model's own chat template takes the place of {name}"
        recipe.differs(key, f"{instead}. If it has none, set data.chat_template=chatml")


def plain_prompt(name: str, key: str, recipe: Recipe) -> None:
    """For a prompt format such as Alpaca's, which needs no chat template and so is often used on a base model."""
    if "data.chat_template" not in recipe.values and not seems_to_chat(recipe.values["model.pretrained"]):
        recipe.set("data.chat_template", "chatml")
    template = recipe.values.get("data.chat_template", "the model's own chat template")
    recipe.differs(key, f"rows are written with {template}, and not as {name} prompts")


def seems_to_chat(model: str) -> bool:
    folder = expanded(model)
    if not os.path.isdir(folder):  # noqa: PTH112  (pathlib raises where access is denied)
        return re.search(r"instruct|chat|-it\b", model, re.IGNORECASE) is not None
    try:
        settings = (folder / "tokenizer_config.json").read_bytes()
        return (folder / "chat_template.jinja").is_file() or "chat_template" in json.loads(settings)
    except (OSError, ValueError):
        return False


def name_packing(key: str, recipe: Recipe) -> None:
    """Their batch counts packed rows. How many conversations fill one is not known before the data is tokenised."""
    rows = recipe.values["batch.size"]
    tokens = rows * recipe.values["data.seq_len"]
    recipe.differs(
        key,
        f"an update had {rows} packed rows, up to {tokens:,} tokens, and here it has {rows} conversations. "
        f"To match, set batch.size to {tokens:,} / a conversation's mean tokens, from what `gacc prepare` counts",
    )
