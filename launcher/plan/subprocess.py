"""A plan made in a process of its own, so that nothing the task's code does can stop a submission."""

import contextlib
import multiprocessing
import os
import sys
from multiprocessing.connection import Connection

from gacc.launcher.config.schema import Config
from gacc.launcher.errors import GaccError
from gacc.launcher.io.text import printable
from gacc.launcher.plan import render
from gacc.launcher.plan.hardware import Hardware

LIMIT_S = 60


def summary(config: Config, hardware: Hardware) -> str:
    """The plan as text, or why there is none."""
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_plan, args=(config, hardware, theirs))  # type: ignore[attr-defined]
    with ours:
        try:
            with theirs:
                process.start()
        except OSError as error:
            return _none(f"no process could be started ({error.strerror}).")
        try:
            if not ours.poll(LIMIT_S):
                return _none(f"it took more than {LIMIT_S} s.")
            return str(ours.recv())
        except EOFError:
            return _none("its process died, perhaps for lack of memory.")
        finally:
            process.kill()
            process.join()


def _none(why: str) -> str:
    return printable(f"gacc: no plan for this job: {why}")


def _plan(config: Config, hardware: Hardware, pipe: Connection) -> None:
    os.dup2(2, 1)  # Standard output is for the job's script or id, so whatever the task prints goes to standard error.
    try:
        with contextlib.redirect_stdout(sys.stderr):
            from gacc.launcher.plan.predict import predict

            pipe.send(render.as_text(predict(config, hardware)))
    except GaccError as error:
        pipe.send(_none(str(error)))
    except Exception as error:
        pipe.send(_none(f"{type(error).__name__}: {error}"))
