"""Reporting what the guards find."""

import logging
from collections.abc import Iterable

from gacc.launcher.distributed.world import World

log = logging.getLogger(__name__)


def warn(world: World, findings: Iterable[str | None]) -> None:
    """Logs on every rank, once each, what any rank found. In a pipeline only the last stage sees the loss."""
    distinct: dict[str | None, None] = {}
    for of_rank in world.gather(list(findings)):
        distinct |= dict.fromkeys(of_rank)
    for finding in distinct:
        if finding:
            log.warning(finding)
