"""A folder of YAML files for Hydra, read as editors on any system save them."""

import codecs
import io
import json
import os
import re
import shlex
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader
from omegaconf.errors import OmegaConfBaseException

from gacc import conf
from gacc.launcher.config import limits, other_trainers
from gacc.launcher.errors import InputError
from gacc.launcher.io.files import expanded

SHIPPED = Path(conf.__file__).parent
ROOT = "config"
SHIPPED_PROVIDER = "main"
USER_PROVIDER = "command-line"
FILE_GROUP = "_from_"
FILE_CHOICE = "file"
"""The config group, and its one choice, as which Hydra sees a recipe that `--from` names."""


class YamlFolder(FileConfigSource):
    @staticmethod
    def scheme() -> str:
        return "folder"

    def is_config(self, config_path: str) -> bool:
        # A user's folder is searched first, but a config.yaml that happens to lie there is not the root.
        hides_root = self.provider == USER_PROVIDER and config_path.removesuffix(".yaml") == ROOT
        return not hides_root and super().is_config(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text = read_text(path)
        tree = parse(text, path)
        if config_path.startswith("recipe/"):
            other_trainers.refuse(tree, path)
            if not is_recipe(text):
                raise InputError(
                    f"{path} must start with the line `# @package _global_`. Without it none of its keys apply."
                )
        return self._result(tree, _package(text), path)

    def _result(self, tree: dict[str, Any], package: str | None, path: Path) -> ConfigResult:
        if isinstance(tree.get("defaults"), list):
            tree["defaults"] = _with_override_keyword(tree["defaults"])
        try:
            config = OmegaConf.create(tree)
        except OmegaConfBaseException as error:
            raise InputError(f"{path}, key {error.full_key}: {str(error).splitlines()[0]}") from None
        header = {"package": package}
        return ConfigResult(config=config, path=f"{self.scheme()}://{self.path}", provider=self.provider, header=header)


class RecipeFile(YamlFolder):
    """One recipe, under any name and in any folder."""

    @staticmethod
    def scheme() -> str:
        return "recipe"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path == FILE_GROUP

    def is_config(self, config_path: str) -> bool:
        return config_path.removesuffix(".yaml") == f"{FILE_GROUP}/{FILE_CHOICE}"

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return []

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path)
        tree = parse(read_text(path), path)
        if others := built_on(tree):
            tree["defaults"] = [f"/recipe/{item}" if item in others else item for item in tree["defaults"]]
        return self._result(tree, "_global_", path)


def _package(text: str) -> str | None:
    match = re.search(r"^\s*#\s*@package\s+(\S+)", text, re.MULTILINE)
    return match[1] if match else None


def is_recipe(text: str) -> bool:
    return _package(text) == "_global_"


def built_on(recipe: dict[str, Any]) -> list[str]:
    """The other recipes that a recipe's `defaults` list names."""
    defaults = recipe.get("defaults")
    if not isinstance(defaults, list):
        return []
    return [item for item in defaults if isinstance(item, str) and item != "_self_" and not item.startswith("/")]


def read(path: Path) -> dict[str, Any]:
    """The keys of a YAML file, or of a JSON file, which may have the tabs that YAML forbids."""
    text = read_text(path)
    if path.suffix.lower() != ".json":
        return parse(text, path)
    try:
        tree = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path} is no config: it must hold one JSON object.")
    return tree


def refuse_misplaced(name: str) -> None:
    """Says what to do with a config file that was given in the place of an override or a recipe's name."""
    path = expanded(name)
    if path.suffix.lower() in (".yaml", ".yml", ".json") and os.path.isfile(path):  # noqa: PTH113  (it never raises)
        other_trainers.refuse(read(path), path)
        raise InputError(f"{name} is a file. To start from it, write --from {shlex.quote(name)}.")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limits.MAX_BYTES + 1)
        if len(data) > limits.MAX_BYTES:
            raise InputError(f"{path} has more than {limits.MAX_BYTES >> 20} MiB, too much for a config. Name another.")
        encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()  # It turns any line ending into \n.
        return text.removesuffix("\x1a")  # Some Windows tools end a file with Ctrl-Z.
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def escape(text: str) -> str:
    """`text` as OmegaConf must be given it, so that it reads no interpolation there."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", text)


def _with_override_keyword(defaults: list[Any]) -> list[Any]:
    """Reads `/model: x` as `override /model: x`, which is all it can mean: the root config has chosen already."""
    groups = [f"/{path.name}" for path in SHIPPED.iterdir() if path.is_dir() and path.name != "recipe"]
    choices = [item for item in defaults if isinstance(item, dict) and len(item) == 1 and next(iter(item)) in groups]
    overrides = [{f"override {group}": name} for item in choices for group, name in item.items()]
    return [item for item in defaults if item not in choices] + overrides


def parse(text: str, path: Path) -> dict[str, Any]:
    loader = get_yaml_loader()
    for tag in ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float"):
        loader.add_constructor(tag, _number)
    try:
        limits.check_yaml(text, path)
        tree = yaml.load(text, Loader=loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML in UTF-8: {str(error).splitlines()[0]}.") from None
    if not isinstance(tree, dict | None):
        raise InputError(f"{path} must hold `key: value` lines, with a space after each colon.")
    return tree or {}


def _number(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> Any:
    """Reads a number as people mean it. YAML 1.1 would take 12:00:00 as 43200 and 010 as 8."""
    if ":" in node.value:
        return node.value
    if re.fullmatch(r"[-+]?\d+", node.value) and node.tag.endswith("int"):
        return int(node.value)
    return yaml.SafeLoader.yaml_constructors[node.tag](loader, node)
