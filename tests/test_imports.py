"""The import contracts of pyproject.toml, which `make lint` runs."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.cli import gacc

REPO = Path(__file__).parents[1]
pytest.importorskip("importlinter")

PLANTED = {
    "The four packages": ("launcher/errors.py", "from gacc.recipes import settings"),
    "The layers of the launcher": ("launcher/engine/flat.py", "def late():\n    import gacc.launcher.training.run"),
    "The layers of the recipes": ("recipes/data/cache/entries.py", "from gacc.recipes.backbones import layers"),
    "No cycle inside any folder": ("launcher/config/keys.py", "from gacc.launcher.config import load"),
    "Only commands and composing use Hydra": ("launcher/io/files.py", "import hydra"),
    "Ranks need no Hydra": ("launcher/training/step.py", "from gacc.launcher.config import compose"),
    "ops needs only torch and Triton": ("ops/layout.py", "import numpy"),
    "No test tools in the source": ("launcher/task/calls.py", "from unittest import mock"),
}


@pytest.mark.slow
def test_the_contracts_hold_and_each_is_broken_by_a_planted_import(tmp_path):
    for name in ("launcher", "conf", "ops", "recipes"):
        shutil.copytree(REPO / name, tmp_path / "gacc" / name, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "gacc/__init__.py").touch()

    def lint():
        command = [str(Path(sys.executable).with_name("lint-imports"))]
        env = os.environ | {"PYTHONPATH": str(tmp_path), "COLUMNS": "200"}
        return gacc("--config", REPO / "pyproject.toml", "--no-cache", cwd=tmp_path, command=command, env=env)

    sound = lint()
    assert sound.status == 0 and f"{len(PLANTED)} kept, 0 broken" in sound.out, sound.out
    for contract, (name, line) in PLANTED.items():
        text = (path := tmp_path / "gacc" / name).read_text()
        path.write_text(f"{text}\n{line}\n")
        done = lint()
        assert done.status == 1 and f"{contract} BROKEN" in done.out, done.out
        path.write_text(text)


def test_the_launcher_has_at_most_four_loose_files():
    assert len(list(REPO.glob("launcher/*.py"))) <= 4
