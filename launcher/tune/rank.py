"""One rank of a trial: real updates, timed."""

import logging
import statistics
import time

from gacc.launcher import gauges
from gacc.launcher.assemble import assemble
from gacc.launcher.cluster.world import World
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import GaccError
from gacc.launcher.model.parameters import DTYPES
from gacc.launcher.tally import Wishes
from gacc.launcher.tune.space import Timing

WARM_UP, FEWEST = 2, 3
_SKIPS = 32


def time_updates(config: Config, world: World, window_s: float) -> Timing:
    """A skipped update leaves out the optimizer, so it is not timed."""
    logging.getLogger("gacc").setLevel(logging.ERROR)  # Every trial would repeat the config's warnings.
    job = assemble(config, world)
    stream = job.train.stream(0, job.batch_size)
    times: list[float] = []
    skips, enough = 0, False
    while not enough:
        started, timed = time.perf_counter(), times[WARM_UP:]
        wishes = Wishes(stop=len(timed) + 1 >= FEWEST and sum(timed) >= window_s)
        attempt = job.loop.step(next(stream), min(len(times), job.steps - 1), wishes)
        if attempt.applied:
            times.append(time.perf_counter() - started)
        elif (skips := skips + 1) > _SKIPS + len(times):
            raise GaccError(f"{skips} updates were skipped, so there is nothing to time. `gacc train` says why.")
        enough = attempt.applied and attempt.totals.wishes.stop
    job.loop.engine.wait()

    timed = times[WARM_UP:]
    low, median, high = statistics.quantiles(timed, method="inclusive")
    return Timing(
        len(times),
        seconds=median,
        spread=(high - low) / median / len(timed) ** 0.5,
        peak_bytes=max(world.gather(gauges.peak_memory(world.device))),
        buckets=max(world.gather(len(getattr(job.loop.engine, "buckets", job.tensors)))),
        gradient_mb=sum(spec.numel for spec in job.tensors) * DTYPES[config.accumulation.dtype].itemsize / 2**20,
    )
