"""A release's folder: its code and examples from the git history, and tiny models and data to train on."""

import contextlib
import runpy
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from tests.recipes import samples
from tests.recipes.data.chat import styles

REPO = Path(__file__).parents[2]
SOURCES = ("launcher", "conf", "ops", "recipes")


@dataclass(frozen=True)
class Release:
    name: str
    folder: Path

    @property
    def code(self):
        """The folder that holds its package `gacc`."""
        return self.folder / "code"

    @property
    def examples(self):
        return self.folder / "examples"

    @property
    def inputs(self):
        """Where every command runs, so that a case can name its files by relative paths."""
        return self.folder / "inputs"

    @property
    def cache(self):
        return self.folder / "cache"


def _extract(commit, names, folder):
    folder.mkdir(parents=True, exist_ok=True)
    archive = subprocess.run(["git", "archive", commit, *names], cwd=REPO, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def _write_chat_model(folder, kind):
    vocab_size = styles.write_tokenizer(folder, styles.TEMPLATES["chatml"])
    auto_class, own_sizes = samples.KINDS[kind]
    settings = samples.SIZES | own_sizes | {"vocab_size": vocab_size, "max_position_embeddings": 512}
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=1, pad_token_id=1, **settings)
    torch.manual_seed(0)
    model = getattr(transformers, auto_class).from_config(config)
    samples.randomised(model).save_pretrained(folder)


def _write_inputs(release):
    folder = release.inputs
    folder.mkdir()
    transformers.logging.disable_progress_bar()
    for kind in samples.KINDS:
        samples.write_model(folder / kind, kind)
    for kind in ("llama", "gpt2"):
        _write_chat_model(folder / f"chat-{kind}", kind)
    samples.write_text(folder / "text.txt")
    samples.write_rows(folder / "reviews.jsonl", samples.reviews(60, seed=0))
    samples.write_rows(folder / "documents.jsonl", samples.reviews(200, seed=1))
    with contextlib.chdir(folder):
        for script in release.examples.glob("*/write_*.py"):
            runpy.run_path(script)


def prepare(release):
    """Fills the release's folder, unless an earlier call finished doing so."""
    ready = release.folder / "ready"
    if ready.exists():
        return
    _extract(release.name, SOURCES, release.code / "gacc")
    (release.code / "gacc/__init__.py").touch()
    _extract(release.name, ["examples"], release.folder)
    shutil.rmtree(release.inputs, ignore_errors=True)
    _write_inputs(release)
    ready.touch()
