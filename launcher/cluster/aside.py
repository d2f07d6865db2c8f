"""Running a task's code in a process of its own, so that nothing it does can stop or change the launcher."""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection

from gacc.launcher.errors import GaccError

LIMIT_S = 60


class NoAnswer(Exception):
    """Why the process gave none."""


def answer(function: Callable[[], str]) -> str:
    """What `function` returns there. Whatever it prints goes to standard error."""
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_send, args=(function, theirs))  # type: ignore[attr-defined]
    with ours:
        try:
            with theirs:
                process.start()
        except OSError as error:
            raise NoAnswer(f"no process could be started ({error.strerror}).") from None
        try:
            if not ours.poll(LIMIT_S):
                raise NoAnswer(f"it took more than {LIMIT_S} s.")
            has_answered, text = ours.recv()
        except EOFError:
            raise NoAnswer("its process died, perhaps for lack of memory.") from None
        finally:
            process.kill()
            process.join()
    if not has_answered:
        raise NoAnswer(text)
    return str(text)


def _send(function: Callable[[], str], pipe: Connection) -> None:
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            pipe.send((True, function()))
    except GaccError as error:
        pipe.send((False, str(error)))
    except Exception as error:
        pipe.send((False, f"{type(error).__name__}: {error}"))
