"""One rank of `gacc eval`."""

from pathlib import Path

from gacc.launcher import run_layout
from gacc.launcher.assemble import assemble
from gacc.launcher.checkpoint import shelf, state
from gacc.launcher.cluster.folder import with_dir
from gacc.launcher.cluster.world import World
from gacc.launcher.config import schema
from gacc.launcher.errors import InputError
from gacc.launcher.evaluate import evaluate
from gacc.launcher.report.records import Outcome


def score(config: schema.Config, world: World) -> Outcome:
    """The weights are those of `run.dir`, else of `checkpoint.init_from`, else the task's own."""
    key, source = (
        ("run.dir", config.run.dir) if config.run.dir else ("checkpoint.init_from", config.checkpoint.init_from)
    )
    reader = None if source is None else shelf.open_path(Path(source), f"{key}=", world)
    if reader is not None:  # The task finds what the run kept, such as its tokenizer.
        config = with_dir(config, run_layout.run_of(reader.folder))
    # No update is made, so there need be no moments and no compiled optimizer.
    job = assemble(
        config.model_copy(
            update={"optimizer": schema.Sgd(), "ops": schema.Ops(backend="torch", fused=config.ops.fused)}
        ),
        world,
    )
    if job.eval is None:
        raise InputError("There is nothing to score: the task's dataset('eval') has no samples.")
    if reader is not None:
        state.load(job, reader, moments=False, exact=True)
    return Outcome(0 if reader is None else reader.manifest.progress.step, scores=evaluate(job))
