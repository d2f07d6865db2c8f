"""The batch script that `gacc submit` writes. Only `slurm.setup` reaches it as shell code."""

import os
import re
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from gacc.launcher.cluster.slurm import INTERRUPTED, command
from gacc.launcher.config.checks import warning_seconds
from gacc.launcher.config.schema import Slurm
from gacc.launcher.errors import InputError

_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_OPTION = re.compile(r"(?:--)?([a-z][a-z0-9-]+)(?:[= ](.*))?", re.DOTALL)
_SET_BY = {
    "nodes": "slurm.nodes",
    "gpus-per-node": "slurm.gpus_per_node",
    "time": "slurm.time",
    "partition": "slurm.partition",
    "account": "slurm.account",
    "dependency": "slurm.dependency",
    "signal": "slurm.signal_s",
    "output": "run.dir",
    "array": "a -m sweep",
    "wrap": "slurm.setup",
}


def config_path(folder: Path, trial: int | None) -> Path:
    return folder / ("config.yaml" if trial is None else f"config-{trial}.yaml")


def log_path(folder: Path, trial: int | str | None) -> Path:
    return folder / ("job.log" if trial is None else f"job-{trial}.log")


def script(slurm: Slurm, folder: Path, trials: int | None, module_folders: Sequence[Path]) -> str:
    """The batch script. `folder` holds the frozen configs and gets the logs, and `trials` is an array's size."""
    config = _shell(str(config_path(folder, None)))
    if trials is not None:
        config = f'{_shell(str(folder))}/config-"$SLURM_ARRAY_TASK_ID".yaml'
    words = [
        f"srun --wait=60 --export=ALL {_shell(sys.executable)} -m gacc.launcher train",
        *(f"--config-dir {_shell(str(path))}" for path in module_folders),
        f"--from {config}",
    ]
    lines = [
        "#!/bin/bash",
        *(_directive(name, value) for name, value in _options(slurm, folder, trials).items()),
        "",
        f"cd {_shell(str(Path.cwd()))} || exit",
        *_setup_lines(slurm),
        "",
        "# The shell outlives a signal, so that the ranks have time to save.",
        "trap : TERM USR1",
        "# srun takes this from its own variable, not from the job's.",
        '[ -z "${SLURM_CPUS_PER_TASK-}" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK',
        f'export {INTERRUPTED}={_shell(str(folder))}/interrupted-"$SLURM_JOB_ID"',
        " \\\n    ".join(words),
        "status=$?",
        "",
        "# gacc requeues by itself, unless it cannot reach SLURM, as in a container, or had not started yet.",
        f"if [[ $status =~ ^({os.EX_TEMPFAIL}|{128 + signal.SIGUSR1})$ && ! -e ${INTERRUPTED} ]]; then",
        f'    read -r state requeue < <(squeue -h -j "{_job(trials)}" -O State,Requeue)',
        f'    [ "$state $requeue" != "RUNNING 1" ] || scontrol requeue "{_job(trials)}"',
        "fi",
        'exit "$status"',
    ]
    return "\n".join(lines) + "\n"


def submit(slurm: Slurm, folder: Path, trials: int | None) -> str:
    """Hands the script in `folder` to sbatch, and returns its answer.

    `SBATCH_*` variables beat a script's options, so the command line, which beats both, repeats them.
    """
    options = _options(slurm, folder, trials)
    words = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    unwanted = {"SBATCH_ARRAY_INX", "SBATCH_WAIT"}
    if slurm.gpus is not None:
        unwanted |= {f"SBATCH_{name}" for name in ("GRES", "GPUS", "GPUS_PER_NODE", "GPUS_PER_SOCKET", "GPUS_PER_TASK")}
    env = {name: value for name, value in os.environ.items() if name not in unwanted}
    return command("sbatch", "--parsable", *words, str(folder / "job.sbatch"), env=env)


def _setup_lines(slurm: Slurm) -> list[str]:
    lines = [slurm.setup] if isinstance(slurm.setup, str) else slurm.setup
    return ["", "# slurm.setup", "set -e", *lines, "set +e"] if lines else []


def _job(trials: int | None) -> str:
    return "$SLURM_JOB_ID" if trials is None else "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"


def _options(slurm: Slurm, folder: Path, trials: int | None) -> dict[str, object]:
    if "\\" in str(folder):
        raise InputError(f"SLURM cannot write a log under {folder}, which has a backslash. Set another run.dir.")
    options: dict[str, object] = {
        "job-name": "gacc",
        "nodes": slurm.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": slurm.gpus_per_node if slurm.gpus and slurm.gres_gpus is None else None,
        "time": slurm.time,
        "partition": slurm.partition,
        "account": slurm.account,
        "dependency": slurm.dependency,
        "array": None if trials is None else f"0-{trials - 1}",
        "output": log_path(Path(str(folder).replace("%", "%%")), None if trials is None else "%a"),
        "open-mode": "append",
        "signal": f"USR1@{warning_seconds(slurm)}",
        "requeue": True,
    }
    for name, value in _extras(slurm):
        if name in _SET_BY:
            raise InputError(f"slurm.extra cannot set --{name}. Use {_SET_BY[name]}.")
        options[name] = value
    if options.get("no-requeue"):
        del options["requeue"]
    return {name: value for name, value in options.items() if value is not None and value is not False}


def _extras(slurm: Slurm) -> Iterator[tuple[str, object]]:
    """The name and value of each option in `slurm.extra`, which is a mapping or a list of `name=value`."""
    if isinstance(slurm.extra, dict):
        for entry, value in slurm.extra.items():
            match = _OPTION.fullmatch(entry.replace("_", "-"))
            if match is None or match[2] is not None:
                raise _not_an_option(entry)
            yield match[1], value
    else:
        for entry in slurm.extra:
            match = _OPTION.fullmatch(entry)
            if match is None:
                raise _not_an_option(entry)
            yield match[1], match[2] or True


def _not_an_option(entry: str) -> InputError:
    return InputError(f"slurm.extra: {entry!r} is not a long option of sbatch. Write slurm.extra.mem=64G.")


def _directive(name: str, value: object) -> str:
    if value is True:
        return f"#SBATCH --{name}"
    text = str(value)
    if _CONTROL.search(text):
        key = _SET_BY.get(name, f"slurm.extra.{name}")
        raise InputError(f"{key} holds a line break or control character, which sbatch cannot take. Remove it.")
    if not re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        text = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'  # sbatch's own quoting, not the shell's.
    return f"#SBATCH --{name}={text}"


def _shell(text: str) -> str:
    """Quotes text as one shell word on one line."""
    return _CONTROL.sub(lambda match: f"'$'\\x{ord(match[0]):02x}''", shlex.quote(text))
