"""`-m`: Hydra's sweeper picks the trials, and each runs in a subfolder on ranks of its own."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from gacc.launcher.cluster import folder, signals, slurm
from gacc.launcher.cluster.failure import Failure, Stopped, announce
from gacc.launcher.cluster.placement import inherited_placement
from gacc.launcher.cluster.stop import Status
from gacc.launcher.commands import next_steps
from gacc.launcher.commands.flags import print_notes
from gacc.launcher.config.compose import Composer
from gacc.launcher.config.overrides import key_of, quote
from gacc.launcher.config.schema import Eval
from gacc.launcher.config.source import ROOT, escape
from gacc.launcher.errors import InputError
from gacc.launcher.io import log_file, run_files
from gacc.launcher.io.columns import table
from gacc.launcher.io.streams import echo, echo_hint
from gacc.launcher.report.records import Outcome
from gacc.launcher.training.launch import launch_training


class _Halt(BaseException):
    """Ends the sweep with a status. Hydra would catch an `Exception` and start the next trial."""


@dataclass(frozen=True)
class Trial:
    name: str
    overrides: list[str]
    status: int
    outcome: Outcome | None = None
    settings: Eval = field(default_factory=Eval)

    @property
    def score(self) -> float | None:
        """The trial's last `eval.metric`. With `eval.patience` it is the best, since such a run ends past its best."""
        if self.outcome is None:
            return None
        return self.outcome.best if self.settings.patience else self.outcome.scores.get(self.settings.metric)

    @property
    def cost(self) -> float:
        return self.settings.cost(self.score)


def sweep(composer: Composer, cfg: DictConfig, argv: list[str]) -> int:
    """Runs the sweep that `cfg` describes, and returns the exit status."""
    if inherited_placement() is not None or slurm.step() is not None:
        raise InputError(
            "A sweep starts its own ranks. Run it without srun or torchrun and set launch.nproc, or use gacc submit -m."
        )
    run_dir = shared_dir(composer, cfg)
    for named in composer.trunks(cfg):
        folder.refuse_the_trunk(run_dir, named)
    with folder.Claim(run_dir) as claim:
        root = claim.make()
        run_files.require_free(root, [root / run_files.SWEEP_CONFIG])
        run_files.unshare(root / run_files.SWEEP_CONFIG)
        claim.remember()
        status = _sweep(composer, cfg, root)
        if status == InputError.status:
            claim.undo()
    if signals.stop_requested() and status != 0 and root.is_dir():
        echo_hint(f"\n{next_steps.to_resume(root, argv)}")
    return status


def _sweep(composer: Composer, cfg: DictConfig, root: Path) -> int:
    trials: list[Trial] = []

    def run_trial(job: DictConfig) -> float:
        """Runs a trial and returns what the sweeper is to minimise."""
        trial = _run(composer, job, root)
        trials.append(trial)
        if trial.status == os.EX_TEMPFAIL or (trial.status and signals.stop_requested()):
            raise _Halt(trial.status)
        return trial.cost

    try:
        each_trial(composer, cfg, root, run_trial)
    except _Halt as halt:
        return int(halt.args[0])
    finally:
        if trials:
            _print_table(trials, root)
    if not trials:
        raise InputError("The sweep has no trials: one of its ranges is empty. range(a,b) stops before b.")
    statuses = {trial.status for trial in trials}
    if statuses == {InputError.status}:
        return InputError.status
    return 0 if statuses <= {0} else 1


def shared_dir(composer: Composer, cfg: DictConfig) -> str | None:
    """`run.dir`, unless it has references and so may differ by trial."""
    with composer.explained():
        return None if OmegaConf.is_interpolation(cfg.run, "dir") else cfg.run.dir


def each_trial(composer: Composer, cfg: DictConfig, root: Path, visit: Callable[[DictConfig], object]) -> None:
    """Has Hydra's sweeper call `visit` with each trial's config. It keeps its own files in `root`."""
    typed = OmegaConf.to_container(cfg.hydra.overrides)
    assert isinstance(typed, dict)
    overrides = [*typed["hydra"], *typed["task"], f"hydra.sweep.dir={quote(escape(str(root)))}"]
    with composer.explained():
        composer.hydra.multirun(ROOT, visit, overrides)


def trial_overrides(hydra: HydraConf) -> list[str]:
    typed = OmegaConf.to_container(hydra.overrides.task)
    assert isinstance(typed, list)
    return [str(line) for line in typed]


@log_file.recording()
def _run(composer: Composer, job: DictConfig, root: Path) -> Trial:
    hydra = HydraConfig.get()
    name = str(hydra.sweep.subdir)
    overrides = trial_overrides(hydra)
    echo(f"gacc: trial {name}: {' '.join(overrides)}")
    print_notes(composer)
    try:
        config = composer.validate(job)
        config = config.in_folder(Path(config.run.dir or root) / name)
        outcome = launch_training(config, set(map(key_of, overrides)), isolate=True)
    except Stopped as stop:
        raise _Halt(stop.status) from None
    except Exception as error:
        failure = Failure.of(error)
        announce(failure)
        with contextlib.suppress(OSError):
            (root / name).rmdir()  # Hydra made it. It is empty if the trial never began.
        return Trial(name, overrides, failure.status)
    return Trial(name, overrides, outcome.stop_reason.status, outcome, config.eval)


def _print_table(trials: list[Trial], root: Path) -> None:
    shared = set.intersection(*(set(trial.overrides) for trial in trials))
    best = min(trials, key=lambda trial: (trial.cost, trial.outcome is None))
    rows = [("trial", "overrides", "status", "step", "loss", best.settings.metric, "")]
    for trial in trials:
        own_overrides = " ".join(line for line in trial.overrides if line not in shared)
        outcome = trial.outcome
        if outcome is None:
            rows.append((trial.name, own_overrides, Status.UNFINISHED, "-", "-", "-", "failed"))
            continue
        status = outcome.stop_reason.state
        score = _number(trial.score)
        if trial.score is not None and trial.cost == best.cost:
            score += " (best)"
        rows.append((trial.name, own_overrides, status, str(outcome.step), _number(outcome.loss), score, ""))
    echo(f"\nSweep of {len(trials)} trial(s) in {root}\n{table(rows)}")


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"
