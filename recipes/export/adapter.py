"""Writing a LoRA adapter with the name of its base model, as `peft` reads it."""

import json
import logging
from pathlib import Path

from gacc.launcher.checkpoint.adapter import PeftAdapter
from gacc.launcher.errors import InputError
from gacc.launcher.io.files import write_atomically
from gacc.recipes.data.corpus import Style
from gacc.recipes.hub import hub
from gacc.recipes.hub.overrides import listed
from gacc.recipes.hub.source import Pretrained

log = logging.getLogger(__name__)

BASE_CONFIG = "base_config.json"
_TASK_TYPES = {"causal": "CAUSAL_LM", "labelled": "SEQ_CLS"}


def write_adapter(adapter: PeftAdapter, source: Pretrained | None, style: Style, folder: Path) -> None:
    name, revision = _base(adapter, source)
    adapter.save(folder, name, _TASK_TYPES.get(style), revision)
    if source is not None and source.overrides and name is not None:
        _write_base_config(source, folder)


def _write_base_config(source: Pretrained, folder: Path) -> None:
    """Under the name `config.json`, it would make `transformers` look for the base's weights in this folder."""
    write_atomically(folder / BASE_CONFIG, json.dumps(source.config, indent=2) + "\n")
    log.warning(
        "This adapter was trained with %s, which its base lacks and peft does not apply. Load the base with "
        'config=AutoConfig.from_pretrained("ADAPTER_FOLDER/%s"), or leave out --adapter.',
        listed(source.overrides),
        BASE_CONFIG,
    )


def _base(adapter: PeftAdapter, source: Pretrained | None) -> tuple[str | None, str | None]:
    """The name and revision of the model that the adapter is to be loaded onto."""
    if adapter.settings.base_is_kept:
        log.warning(
            "This adapter fits only the weights that checkpoint.init_from gave its run, so its adapter_config.json "
            "names no base. Load it onto an export of that checkpoint, or leave out --adapter."
        )
        return None, None
    if source is None or not source.with_weights:
        raise InputError(
            "--adapter: this run's base is its random first weights, which no file holds, so peft would have "
            "nothing to load the adapter onto. Leave the flag out, for the merged model."
        )
    return hub.origin(source.name, source.run_dir)
