"""From the files that the user names to a recipe."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gacc.launcher.config import other_trainers, source
from gacc.launcher.config.other_trainers import AXOLOTL, DEEPSPEED, LLAMA_FACTORY
from gacc.launcher.errors import InputError
from gacc.launcher.importing import axolotl, datasets, deepspeed, llama_factory, llama_factory_v1
from gacc.launcher.importing.batch import Batch
from gacc.launcher.importing.dropped import ADVICE
from gacc.launcher.importing.llama_factory import DATASET_INFO
from gacc.launcher.importing.recipe import Recipe
from gacc.launcher.importing.settings import Settings

_LOCATION_KEYS = {"file_name", "hf_hub_url", "ms_hub_url", "om_hub_url", "script_url", "cloud_file_name"}


class _File(NamedTuple):
    path: Path
    tree: dict[str, Any]


def to_recipe(paths: Sequence[Path], batch: Batch) -> Recipe:
    files = _by_kind(paths)
    trainer = next(kind for kind in (AXOLOTL, LLAMA_FACTORY, DEEPSPEED) if kind in files)
    recipe = Recipe(trainer)
    settings = Settings({} if trainer == DEEPSPEED else files[trainer].tree, files[trainer].path)
    packing_key = None
    if trainer == AXOLOTL:
        axolotl.convert(settings, batch, recipe)
        packing_key = axolotl.packs(settings)
    elif trainer == LLAMA_FACTORY and "train_dataset" in settings:
        llama_factory_v1.convert(settings, batch, recipe)
    elif trainer == LLAMA_FACTORY:
        info = files[DATASET_INFO].path if DATASET_INFO in files else None
        llama_factory.convert(settings, info, batch, recipe)
        packing_key = llama_factory.packs(settings)

    settings.skip("deepspeed")
    if file := files.get(DEEPSPEED) or _named_deepspeed(settings, recipe):
        prefix = "" if trainer == DEEPSPEED else "deepspeed."
        deepspeed.convert(settings.adopt(Settings(deepspeed.without_auto(file.tree), file.path, prefix)), batch, recipe)
    batch.write(recipe)
    if packing_key and recipe.base == "sft":
        datasets.name_packing(packing_key, recipe)
    for key in settings.unread():
        recipe.differences.setdefault(key, ADVICE.get(key, ""))
    return recipe


def _by_kind(paths: Sequence[Path]) -> dict[str, _File]:
    files: dict[str, _File] = {}
    for path in paths:
        tree = source.read(path)
        kind = other_trainers.trainer_of(tree) or (DATASET_INFO if _lists_datasets(tree) else None)
        if kind is None:
            raise _no_such_config(path, tree)
        rivals = (AXOLOTL, LLAMA_FACTORY) if kind in (AXOLOTL, LLAMA_FACTORY) else (kind,)
        for rival in files.keys() & rivals:
            raise InputError(f"{files[rival].path} and {path} are for different runs. Import one at a time.")
        files[kind] = _File(path, tree)
    if DATASET_INFO in files and LLAMA_FACTORY not in files:
        raise InputError(f"{files[DATASET_INFO].path} only lists datasets. Give it with a LLaMA-Factory config.")
    return files


def _lists_datasets(tree: dict[str, Any]) -> bool:
    return any(isinstance(entry, dict) and entry.keys() & _LOCATION_KEYS for entry in tree.values())


def _no_such_config(path: Path, tree: dict[str, Any]) -> InputError:
    if not tree:
        return InputError(f"{path} is empty. Name an Axolotl or LLaMA-Factory YAML, or a DeepSpeed JSON.")
    if "task" in tree or source.is_recipe(source.read_text(path)):
        return InputError(f"{path} is gacc's own, and needs no import. Train it with `gacc train --from FILE`.")
    return InputError(
        f"{path} is not a config of Axolotl (with base_model), LLaMA-Factory (with model_name_or_path and stage or "
        "dataset) or DeepSpeed (with zero_optimization or train_batch_size)."
    )


def _named_deepspeed(settings: Settings, recipe: Recipe) -> _File | None:
    """The DeepSpeed config that the trainer's config names or holds."""
    named = settings.get("deepspeed")
    if not named:
        return None
    if isinstance(named, dict):
        return _File(settings.path, named)
    if path := datasets.locate(str(named), settings.path):
        return _File(path, source.read(path))
    recipe.differs("deepspeed", f"{named} was not found. Give it to `gacc import` after the config")
    return None
