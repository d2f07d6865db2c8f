"""Refusing `parallel` sizes that the model cannot be split by, before any rank starts. This imports no torch."""

import contextlib
import logging
from functools import partial

from gacc.launcher.cluster import aside, guest
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError


def require_divisible(config: Config, ranks: int | None) -> None:
    """What cannot be told from the model's shapes alone, and every other fault, is left for the ranks to report."""
    if not config.parallel.in_use or guest.is_guest():  # A user's own process may not survive a fork.
        return
    with contextlib.suppress(aside.NoAnswer):
        if refusal := aside.answer(partial(_refusal, config, ranks)):
            raise InputError(refusal)


def _refusal(config: Config, ranks: int | None) -> str:
    import torch

    from gacc.launcher.assembly import parallel
    from gacc.launcher.assembly.instantiate import make_task_read_only
    from gacc.launcher.task.abilities import Outlines, Parallelises, supports

    logging.disable(logging.WARNING)  # The ranks give those.
    task = make_task_read_only(config)
    model = torch.nn.Module()
    if supports(task, Parallelises):
        if not supports(task, Outlines):
            return ""
        with torch.device("meta"):
            model, _ = task.outline(1)
    try:
        parallel.checked_sizes(config, ranks, task, model)
    except InputError as error:
        return str(error)
    return ""
