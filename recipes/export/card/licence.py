"""The licence that the base model's own card states."""

import contextlib
import re
from pathlib import Path
from typing import Any

import yaml

from gacc.launcher.io.export_files import BASE_CARD, CARD
from gacc.recipes.export.card import names
from gacc.recipes.hub import hub, locations, original

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_VALID = {
    "license": re.compile(r"[\w.+-]+", re.ASCII),
    "license_name": re.compile(r"[\w.+ -]+", re.ASCII),
    "license_link": re.compile(r"https?://[\w.-]+(?:/[\w./%+~#-]*)?", re.ASCII),
}


def of_base(name: str, run: Path | None, export: Path) -> dict[str, Any]:
    """The keys of the front matter that give the licence. A link may name a file of the export."""
    stated = _front_matter(_card(name, run, export))
    files = [path.name for path in export.iterdir()]
    licence = {}
    for key, valid in _VALID.items():
        value = stated.get(key)
        texts = value if isinstance(value, list) and key == "license" else [value]
        if value in files or (texts and all(isinstance(text, str) and valid.fullmatch(text) for text in texts)):
            licence[key] = value
    return licence if "license" in licence else {}


def _card(name: str, run: Path | None, export: Path) -> str:
    """The base's card, from the first place that has it. The hub is not asked."""
    places = [export / BASE_CARD]
    if run is not None:
        places.append(run / original.KEPT_FILES / CARD)
    places.append(locations.find(name, run) / CARD)
    if repository := names.hub_model(name, run):
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(repository, CARD, revision=hub.origin(name, run)[1])
        if isinstance(cached, str):
            places.append(Path(cached))
    for path in places:
        with contextlib.suppress(OSError):
            return path.read_text(encoding="utf-8-sig", errors="replace")
    return ""


def _front_matter(card: str) -> dict[str, Any]:
    """Empty for a card that has none, or a damaged one."""
    found = _FRONT_MATTER.match(card)
    try:
        stated = yaml.safe_load(found[1]) if found else None
    except (yaml.YAMLError, ValueError, RecursionError):
        return {}
    return stated if isinstance(stated, dict) else {}
