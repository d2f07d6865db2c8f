"""Refusing a run that would change a user's file or one of its own inputs, before it writes anything."""

import os
import re
from pathlib import Path

from gacc.launcher.config import inputs
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_files, run_folder, staging


def require(config: Config, run: Path) -> None:
    """Refuses to train `config` in the folder `run`, which need not exist yet, unless that is safe."""
    is_new = not run_folder.checkpoints(run)
    try:
        files, folders = _written(config, run, is_new)
        checkpoints = [path for path in run.glob("checkpoints/*") if re.fullmatch(r"(step|partial)-\d+", path.name)]
        _spare_inputs(config, run, is_new, [*files, *folders, *checkpoints])

        for folder in (run / "logs", run / "checkpoints", *folders):
            if os.path.lexists(folder) and not folder.is_dir():
                raise run_files.in_the_way(folder)
        for folder in folders:
            files += [path for path in staging.files_in(folder) if not path.name.startswith(".")]
        run_files.require_free(run, files)
        for path in checkpoints:
            is_ours = run_files.is_checkpoint if path.name.startswith("step-") else run_files.holds_only_ours
            if not is_ours(run, path):
                raise run_files.in_the_way(path)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Set another run.dir.") from None


def _written(config: Config, run: Path, is_new: bool) -> tuple[list[Path], list[Path]]:
    """The files that the run may write, and the folders that it fills and then reads as a whole."""
    names = [run_files.LOCK, run_files.LOCK_OWNER, run_folder.CONFIG, run_folder.MODULES, run_folder.BRANCH]
    files = [*(run / name for name in names), *appended_to(run)]
    folders = []
    samples = run / run_folder.SAMPLES  # Without prompts, a callback of the user's may keep a file of this name.
    if config.eval.prompts or not run_files.is_run(run) or run_files.is_ours(run, samples):
        files.append(samples)
    if config.log.wandb:
        files.append(run / "wandb-id")
        files += [run / name for name in run_files.WANDB_LINKS if not (run / name).is_symlink()]
    if config.profile.steps:
        files += [path for path in run.glob("profile/*") if run_files.has_our_name(run, path)]
    # Any other task may keep its own files under these names. If it has gacc write them, that asks first.
    if is_new and (config.checkpoint.branch_from or config.task_takes_text()):
        files.append(run / "labels.json")
        folders += [run / "tokenizer", run / "pretrained"]
    if is_new and config.lora.rank and (config.checkpoint.branch_from or config.checkpoint.init_from):
        folders.append(run / run_folder.BASE)
    return files, folders


def appended_to(run: Path) -> list[Path]:
    logs = [path for path in sorted(run.glob("logs/*")) if run_files.has_our_name(run, path)]
    return [run / run_folder.METRICS, *logs]


def _spare_inputs(config: Config, run: Path, is_new: bool, written: list[Path]) -> None:
    """Refuses a run whose folder, or one of the paths `written` in it, is also one of its inputs."""
    by_real_path = {inputs.real(path): path for path in written if os.path.lexists(path)}
    for each in inputs.of(config):
        is_read_whole = each.kind == "run" or (each.kind == "model" and is_new)
        if is_read_whole and each.real == inputs.real(run):
            other_fix = "" if is_new else f", or resume this run with {each.key}=null"
            raise InputError(
                f"run.dir={run} is the folder of {each}, and a run never writes in its inputs. "
                f"Set another run.dir{other_fix}."
            )
        for path in each.reached:
            for above in (path, *path.parents):
                if above in by_real_path:
                    raise InputError(
                        f"{each} reads {by_real_path[above]}, which a run in that folder would change. "
                        "Move or copy it elsewhere, or set another run.dir."
                    )
