"""`gacc train`: compose the config, then run it or sweep over it."""

from gacc.launcher.cluster import failure
from gacc.launcher.cluster.launchers import speaks_for_the_job
from gacc.launcher.commands import flags, next_steps
from gacc.launcher.config.overrides import key_of
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.io import log_file
from gacc.launcher.io.streams import echo_hint
from gacc.launcher.training.launch import launch_training

_DESCRIPTION = """Train, on ranks that gacc starts or those of srun or torchrun.

  gacc train +recipe=bert
  gacc train +recipe=bert launch.nproc=2 accumulation.steps=4
  gacc train +recipe=bert -m optimizer.lr=1e-3,1e-4
  gacc train +recipe=bert --cfg job          (shows every key)
  gacc train --config-dir mine +recipe=mine
  gacc train run.dir=runs/mine               (resumes that run)

Exit status: 0 finished, or ended by eval.patience or a callback; 2 bad config or input; 75 saved and stopped by a
signal; 1 any other failure."""


@log_file.recording()
def main(argv: list[str]) -> int:
    args, composer = flags.ConfigParser("train", _DESCRIPTION).read(argv)

    given = {key_of(line) for line in args.overrides}
    cfg = composer.compose(args.overrides, sweep=args.multirun)
    refuse_slurm_keys(given)
    if flags.is_sweep(cfg, args):
        from gacc.launcher.commands.sweep import sweep

        return sweep(composer, cfg, argv)
    config = composer.validate(cfg)
    flags.print_notes(composer)
    return _train(config, given, argv)


def _train(config: Config, given: set[str], argv: list[str]) -> int:
    """Runs the job and says what comes next. A failure is reported here, where the run's log still takes it."""
    with failure.advising(next_steps.AfterFailure(config.run.dir, argv)):
        try:
            outcome = launch_training(config, given)
        except BrokenPipeError:  # The reader of the output has gone, and `main` ends quietly.
            raise
        except (Exception, KeyboardInterrupt) as error:
            found = failure.INTERRUPTED if isinstance(error, KeyboardInterrupt) else failure.Failure.of(error)
            failure.announce(found)
            return found.status
    if speaks_for_the_job():
        echo_hint(f"\n{next_steps.after(outcome)}")
    return outcome.stop_reason.status


def refuse_slurm_keys(given: set[str]) -> None:
    if for_submit := sorted(key for key in given if key.partition(".")[0] == "slurm"):
        raise InputError(f"{for_submit[0]} has no effect on `gacc train`. Use `gacc submit`, or leave it out.")
