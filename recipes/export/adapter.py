"""Writing a LoRA adapter with the name of its base model, as `peft` reads it, and keeping one that a run began from."""

import json
import logging
import shutil
from pathlib import Path

from gacc.launcher.checkpoint import directory
from gacc.launcher.checkpoint.adapter import PeftAdapter
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_files, staging
from gacc.launcher.io.files import write_atomically
from gacc.recipes.data.corpus import Style
from gacc.recipes.data.tokenizers import tokenizer_files
from gacc.recipes.hub import adapter_config, adapter_folder, hub
from gacc.recipes.hub.adapter_folder import BASE_CONFIG
from gacc.recipes.hub.overrides import listed
from gacc.recipes.hub.source import Pretrained

log = logging.getLogger(__name__)

_TASK_TYPES = {"causal": "CAUSAL_LM", "labelled": "SEQ_CLS"}


def write_adapter(adapter: PeftAdapter, source: Pretrained | None, style: Style, folder: Path) -> None:
    name, revision = _base(adapter, source)
    adapter.save(folder, name, _TASK_TYPES.get(style), revision)
    if source is not None and source.overrides and name is not None:
        _write_base_config(source, folder)


def keep_adapter(source: Pretrained | None) -> None:
    """Copies the adapter that a new run starts from into its folder, in place of any from an earlier start."""
    if source is None or source.run_dir is None or source.adapter is None:
        return
    names = [adapter_config.FILE, adapter_folder.WEIGHTS, BASE_CONFIG]
    folder = source.adapter.weights().parent
    if source.adapter.tokenizer is not None:  # The run may have read another. This adds its files to the same folder.
        source.adapter.fetch(tokenizer_files.PATTERNS)
    with run_files.adding(source.run_dir, replaced=adapter_folder.COPY) as draft:
        copy = draft / adapter_folder.COPY
        copy.mkdir(parents=True)
        tokenizer_files.copy(folder, copy)
        for name in names:
            if (folder / name).is_file():
                shutil.copyfile(folder / name, copy / name)
        for path in staging.files_in(copy):
            directory.sync(path)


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
