"""A folder of YAML files for Hydra, read as editors on any system save them."""

import codecs
import io
import re
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader
from omegaconf.errors import OmegaConfBaseException

from gacc import conf
from gacc.launcher.config import limits
from gacc.launcher.errors import InputError

SHIPPED = Path(conf.__file__).parent
ROOT = "config"
SHIPPED_PROVIDER = "main"
USER_PROVIDER = "command-line"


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
        package = re.search(r"^\s*#\s*@package\s+(\S+)", text, re.MULTILINE)
        tree = parse(text, path)
        if config_path.startswith("recipe/") and (package is None or package[1] != "_global_"):
            raise InputError(
                f"{path} must start with the line `# @package _global_`. Without it none of its keys apply."
            )
        if isinstance(tree.get("defaults"), list):
            tree["defaults"] = _with_override_keyword(tree["defaults"])
        try:
            config = OmegaConf.create(tree)
        except OmegaConfBaseException as error:
            raise InputError(f"{path}, key {error.full_key}: {str(error).splitlines()[0]}") from None
        header = {"package": package[1] if package else None}
        return ConfigResult(config=config, path=f"{self.scheme()}://{self.path}", provider=self.provider, header=header)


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
