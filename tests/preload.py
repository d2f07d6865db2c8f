"""What the server that forks the ranks of `tests/ranks.py` imports once, so that each rank need not."""

import contextlib
import multiprocessing.forkserver
import os
import sys
from pathlib import Path

_HELPERS = [
    *("tests.ranks", "tests.toys", "tests.reference", "tests.cli", "tests.launcher.checkpoint.runs"),
    *("hypothesis.strategies", "torch.utils.serialization"),
]
_TRANSFORMERS = [
    *("transformers.models.llama.modeling_llama", "transformers.models.auto.modeling_auto"),
    *("transformers.models.auto.tokenization_auto", "transformers.generation.utils"),
]


def start_server():
    """Starts it in the repository's root, the only place where it finds `tests`, and before a test sets a variable."""
    modules = [*multiprocessing.forkserver._forkserver._preload_modules, *_HELPERS]
    if (
        os.environ.get("GACC_TEST_DEVICE", "cpu") == "cpu"
    ):  # Importing `transformers` may start CUDA, which survives no fork.
        modules += ["tests.interpreter"]
        modules += _TRANSFORMERS if "transformers" in sys.modules else []
        modules += ["peft"] if "peft" in sys.modules else []
    multiprocessing.set_forkserver_preload([*modules, "tests.frozen"])
    with contextlib.chdir(Path(__file__).parents[1]):
        multiprocessing.forkserver.ensure_running()
