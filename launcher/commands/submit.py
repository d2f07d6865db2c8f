"""`gacc submit`: freeze the config, write a batch script and hand it to SLURM."""

import contextlib
import shutil
import tempfile
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from gacc.launcher.cluster import clearance, folder, naming, sbatch, slurm
from gacc.launcher.commands import flags
from gacc.launcher.commands.plan import add_gpu_flags
from gacc.launcher.commands.sweep import each_trial, shared_dir, trial_overrides
from gacc.launcher.config import load, plugins
from gacc.launcher.config.checks import check_ranks
from gacc.launcher.config.compose import Composer
from gacc.launcher.config.overrides import key_of
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import GaccError, InputError
from gacc.launcher.io.streams import echo, echo_stderr
from gacc.launcher.plan import hardware, subprocess
from gacc.launcher.training import preflight

_DESCRIPTION = """Submit a run to SLURM. The job saves and requeues itself before its time limit.

  gacc submit +recipe=bert slurm.nodes=2 slurm.gpus_per_node=8 slurm.time=12:00:00
  gacc submit +recipe=bert -m optimizer.lr=1e-3,1e-4      (a job array)
  gacc submit run.dir=runs/mine                           (resumes that run)
  gacc submit +recipe=bert --dry-run                      (prints the script)"""


def main(argv: list[str]) -> int:
    parser = flags.ConfigParser("submit", _DESCRIPTION)
    parser.add_argument("--dry-run", action="store_true", help="print the script; write and submit nothing")
    parser.add_argument("--no-plan", action="store_true", help="leave out the summary of `gacc plan`")
    add_gpu_flags(parser)
    args, composer = parser.read(argv)
    for name in ("gpu", "ram", "mfu", "tflops"):
        if args.no_plan and getattr(args, name):
            raise InputError(f"--{name} is for the plan, which --no-plan leaves out. Give only one of the two.")

    cfg = composer.compose(args.overrides, sweep=args.multirun)
    is_array = flags.is_sweep(cfg, args)
    configs = _trials(composer, cfg) if is_array else [_checked(composer, cfg, args.overrides)]
    if any(config.slurm != configs[0].slurm for config in configs):
        raise InputError("The trials of a job array share their slurm.* keys. Submit once for each value.")
    run_dir = shared_dir(composer, cfg) if is_array else configs[0].run.dir

    # Anything that should be said or refused before a job is queued goes here: the configs are final.
    root = folder.top(run_dir) if run_dir else folder.top(None) / naming.stamp()
    for trial, config in enumerate(configs):
        clearance.require(config, _run_folder(config, root, trial if is_array else None))
    preview = _script(configs, root / "slurm" / naming.stamp(), is_array)
    if not args.dry_run and shutil.which("sbatch") is None:
        raise InputError("There is no sbatch on this machine. Submit from a login node, or use --dry-run.")
    flags.print_task_notes(configs, "submit")
    for config in {(str(each.parallel), str(each.task)): each for each in configs}.values():
        preflight.require_divisible(config, _known_ranks(config))
    if not args.no_plan:
        title = f"The first of {len(configs)} trials:\n" if is_array else ""
        assumed = hardware.assume(configs[0], args.gpu, 0, args.mfu, args.tflops, args.ram)
        summary = subprocess.summary(configs[0], assumed)
        echo_stderr(f"{title}{summary}\n")
    if args.dry_run:
        print(preview, end="")
    else:
        _submit(configs, run_dir, is_array)
    return 0


def _checked(composer: Composer, cfg: DictConfig, overrides: list[str]) -> Config:
    config = composer.validate(cfg)
    flags.print_notes(composer)
    folder.refuse_the_trunk(config.run.dir, config.checkpoint.branch_from)
    if ranks := _known_ranks(config):
        check_ranks(config, ranks, set(map(key_of, overrides)))
    return config


def _known_ranks(config: Config) -> int | None:
    ranks = hardware.assume(config).ranks
    has_a_rank_for_each_gpu = bool(config.slurm.gpus) and config.device != "cpu"
    are_ranks_known = config.launch.nproc != "auto" or has_a_rank_for_each_gpu
    return ranks if are_ranks_known and "ntasks" not in str(config.slurm.extra) else None


def _trials(composer: Composer, cfg: DictConfig) -> list[Config]:
    if not cfg.hydra.sweeper._target_.endswith(".BasicSweeper"):
        raise InputError(
            "A job array needs all its trials in advance, which only Hydra's basic sweeper gives. "
            "Run `gacc train -m` in a batch script of your own."
        )
    configs: list[Config] = []

    def collect(job: DictConfig) -> None:
        configs.append(_checked(composer, job, trial_overrides(HydraConfig.get())))

    with tempfile.TemporaryDirectory(prefix="gacc-") as scratch:
        each_trial(composer, cfg, Path(scratch), collect)
    return configs


def _run_folder(config: Config, root: Path, trial: int | None) -> Path:
    if trial is None:
        return root
    return folder.top(config.run.dir or str(root)) / str(trial)


def _script(configs: list[Config], files: Path, is_array: bool) -> str:
    modules = [path for path in plugins.module_folders() if path != Path.cwd().resolve() and path.is_dir()]
    return sbatch.script(configs[0].slurm, files, len(configs) if is_array else None, modules)


def _submit(configs: list[Config], run_dir: str | None, is_array: bool) -> None:
    """Writes the job's files and submits it. Each submission has its own folder, so none changes a queued job."""
    is_new = not run_dir or not folder.top(run_dir).exists()
    try:
        root = folder.make(run_dir) if run_dir else naming.new_folder(folder.top(None))
        files = naming.new_folder(root / "slurm")
        for index, config in enumerate(configs):
            trial = index if is_array else None
            load.write(config.in_folder(_run_folder(config, root, trial)), sbatch.config_path(files, trial))
        (files / "job.sbatch").write_text(_script(configs, files, is_array), encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {error.filename}: {error.strerror}. Set another run.dir.") from None
    try:
        answer = sbatch.submit(configs[0].slurm, files, len(configs) if is_array else None)
    except slurm.Refused as error:
        shutil.rmtree(files)
        if is_new:
            with contextlib.suppress(OSError):  # Only if nothing else has been put there.
                files.parent.rmdir()
                root.rmdir()
        raise InputError(
            f"SLURM refused the job. Check the slurm.* keys; --dry-run shows the script.\n{error}"
        ) from None
    if not answer.strip():
        raise GaccError(f"sbatch gave no job id for {files / 'job.sbatch'}.")
    job = answer.split()[-1].partition(";")[0]
    array = f", an array of {len(configs)} trials" if is_array else ""
    print(f"Submitted job {job}{array}")
    echo(f"  run     {root}\n  log     {sbatch.log_path(files, '*' if is_array else None)}")
    echo(f"  script  {files / 'job.sbatch'}")
