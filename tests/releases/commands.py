"""Runs `gacc`, a release's or this checkout's, in forks of a process that has imported torch but not gacc."""

import gc
import importlib
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

_LIBRARIES = (
    "hydra",
    "torch._dynamo",
    "torch.distributed.elastic.multiprocessing",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)
_MODEL_TYPES = ("bert", "distilbert", "gpt2", "llama")


class Failed(Exception):
    """A command failed, or its result is not the release's."""


def in_fork(function, *arguments):
    """Returns the exit status of a fork that calls `function`."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def import_libraries():
    """Imports the slow ones, so that no fork has to."""
    for name in _LIBRARIES:
        importlib.import_module(name)
    for name in _MODEL_TYPES:
        importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def use_code(folder):
    """Makes the `gacc` in `folder` this process's, or with None the installed one."""
    assert "gacc.launcher" not in sys.modules
    if folder is not None:
        sys.path.insert(0, str(folder))
        os.environ["PYTHONPATH"] = str(folder)
    main = importlib.import_module("gacc.launcher.commands.main")
    assert folder is None or Path(main.__file__).is_relative_to(folder), main.__file__
    gc.freeze()


def _command(words, cwd, cache, out, err):
    os.dup2(out.fileno(), sys.stdout.fileno())
    os.dup2(err.fileno(), sys.stderr.fileno())
    os.chdir(cwd)
    os.environ["GACC_CACHE"] = str(cache)
    sys.argv[1:] = words
    runpy.run_module("gacc.launcher", run_name="__main__", alter_sys=True)


def gacc(*arguments, cwd, cache):
    """Returns the command's standard output."""
    words = [str(argument) for argument in arguments]
    with tempfile.TemporaryFile("a+") as out, tempfile.TemporaryFile("a+") as err:
        status = in_fork(_command, words, cwd, cache, out, err)
        out.seek(0)
        err.seek(0)
        if status != 0:
            raise Failed(f"`gacc {' '.join(words)}` ended with status {status}:\n{err.read()[-2000:]}")
        return out.read()
