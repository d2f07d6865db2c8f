"""Jobs on a real two-node SLURM, which `tests/mini-slurm` starts on loopback."""

import os
import pty
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests import hungry
from tests.cli import COMMAND, gacc, gacc_forked, metrics, read_config
from tests.trouble import checkpoints, is_gone, rank_pids, recipe, steps, until, weights

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
ALL_STEPS = list(range(1, 9))
ASKING_S = 0.4
"""Between questions to SLURM. Each takes a new process, and time from the tests that run beside these."""


def run(*words):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True).stdout.strip()


def free_ports():
    """The first of three in a row, below those that the system hands out."""
    for first in range(20000 + os.getpid() % 3000 * 3, 32000, 3):
        try:
            for port in range(first, first + 3):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first
    raise AssertionError("no free ports")


@pytest.fixture(scope="module", autouse=True)
def cluster():
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    if not all(shutil.which(name, path=path) for name in ("slurmctld", "slurmd", "sbatch", "munged", "unshare")):
        pytest.skip("needs SLURM: apt-get install slurmctld slurmd slurm-client munge")
    if os.geteuid() or subprocess.run(["unshare", "--uts", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("starting SLURM needs root and the right to make namespaces")
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder, pytest.MonkeyPatch.context() as patch:
        Path(folder).chmod(0o755)  # munge insists.
        patch.setenv("PATH", path)
        patch.setenv("MINI_SLURM_DIR", folder)
        patch.setenv("MINI_SLURM_PORT", str(free_ports()))
        patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        try:
            run(ROOT / "tests/mini-slurm", "up")
            yield
        finally:
            run(ROOT / "tests/mini-slurm", "down")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    if jobs := set(run("squeue", "-h", "-o", "%F").split()):
        run("scancel", *jobs)


def submit(folder, *overrides):
    """The job's id and its log."""
    result = gacc_forked("submit", *recipe(folder), *overrides, cwd=folder)
    assert result.status == 0, result.err
    return re.search(r"job (\d+)", result.out)[1], Path(re.search(r"log +(.*)", result.out)[1])


def sbatch(folder, options, *overrides, before="srun"):
    """A user's own script, with nothing in it but the command."""
    line = shlex.join([*COMMAND, "train", *recipe(folder), *overrides])
    return run("sbatch", "--parsable", "--open-mode=append", *options.split(), f"--wrap={before} {line}")


def ended(job):
    """Waits for the job, with a short pause after a requeue. Returns its exit status and how often it was requeued."""

    def is_over():
        rows = [row.split() for row in run("squeue", "-h", "-r", "-j", job, "-o", "%i %T %r").splitlines()]
        for name, state, reason, *_ in rows:
            if (state, reason) == ("PENDING", "BeginTime"):
                time.sleep(1.1)  # A node fails a job that starts again in the second in which it was killed.
                subprocess.run(["scontrol", "update", f"JobId={name}", "StartTime=now"], capture_output=True)
        return not rows

    until(is_over, ASKING_S)
    facts = run("scontrol", "show", "job", job)
    return int(re.search(r"\bExitCode=(\d+)", facts)[1]), int(re.search(r"Restarts=(\d+)", facts)[1])


def log(job):
    return Path(f"slurm-{job}.out").read_text()


def undisturbed(folder, ranks):
    assert gacc_forked("train", *recipe(folder), f"launch.nproc={ranks}", "run.dir=calm", cwd=folder).status == 0
    return weights(folder / "calm")


@pytest.mark.parametrize(
    ("script", "options", "overrides"),
    [
        ("task_per_gpu", "--ntasks-per-node=2 --distribution=cyclic", []),
        ("task_per_node", "", ["launch.nproc=2"]),
    ],
)
def test_the_example_scripts_give_ranks_0_to_3_once_each(tmp_path, script, options, overrides):
    text = (ROOT / f"examples/{script}.sbatch").read_text()
    Path("job.sbatch").write_text(re.sub(r"#SBATCH --gpus.*\n", "", text))  # This cluster has none.
    job = run("sbatch", "--parsable", "-c1", *options.split(), "job.sbatch", *recipe(tmp_path), *overrides)
    assert ended(job) == (0, 0), log(job)
    ranks = sorted((mark.name.rpartition("-")[0], mark.read_text()) for mark in tmp_path.glob("rank-*"))
    assert ranks == [(f"rank-{rank}-of-4", f"node{rank // 2 + 1}") for rank in range(4)]
    assert [path.name for path in Path("runs").iterdir()] == [f"slurm-{job}"]
    assert steps(Path(f"runs/slurm-{job}")) == ALL_STEPS


def test_the_pretraining_script_trains_a_trunk_cools_a_branch_and_exports(tmp_path):
    Path("job.sbatch").write_text(re.sub(r"#SBATCH --gpus.*\n", "", (ROOT / "examples/pretrain.sbatch").read_text()))
    tiny = ["model=llama_tiny", "data.tokenizer=null", "data.seq_len=8", "batch.size=4", "schedule.warmup_steps=1"]
    job = run("sbatch", "--parsable", "-c1", "job.sbatch", "out", "2", "2", *tiny, f"data.path={ROOT / 'LICENSE'}")
    assert ended(job) == (0, 0), log(job)
    assert [row["lr"] for row in metrics(Path("out/cooled-at-2")) if "lr" in row] == [0.003, 0.0015]
    assert Path("out/cooled-at-2/export/model.safetensors").exists()


@pytest.mark.parametrize(("options", "overrides"), [("-N2 -n3", ["checkpoint.every=2"]), ("-N2", [])])
def test_a_rank_on_another_node_runs_out_of_memory(tmp_path, options, overrides):
    line = ["train", *hungry.recipe(tmp_path)]
    command = shlex.join([*COMMAND, *line, "task.where=loss", "run.dir=run", *overrides])
    job = run("sbatch", "--parsable", "-c1", *options.split(), f"--wrap=srun {command}")
    assert ended(job) == (0, 0), log(job)
    assert log(job).count("with accumulation.micro_batch=") == 1
    assert gacc_forked(*line, "run.dir=calm", cwd=tmp_path).status == 0
    hungry.assert_same_curve(tmp_path / "run", tmp_path / "calm")


def test_all_tasks_end_when_no_layout_is_left(tmp_path):
    line = [*COMMAND, "train", *hungry.recipe(tmp_path), "task.where=model", "sharding.stage=1"]
    job = run("sbatch", "--parsable", "-c1", "-N2", f"--wrap=srun {shlex.join(line)}")
    assert ended(job) == (1, 0), log(job)
    assert log(job).count("It left sharding.stage=1 as you set") == 1


def test_two_jobs_on_one_node_with_their_port_taken(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("MASTER_PORT", str(taken.getsockname()[1]))
        jobs = [sbatch(tmp_path, "-w node1 -N1 -n2", f"seed={seed}") for seed in (0, 1)]
        assert [ended(job) for job in jobs] == [(0, 0), (0, 0)], list(map(log, jobs))
    first, second = (weights(tmp_path / f"runs/slurm-{job}") for job in jobs)
    assert first == undisturbed(tmp_path, 2) != second


def test_a_submitted_job_is_signalled_and_requeued_to_the_same_weights(tmp_path):
    name = "a [b]=é %j $(touch planted) 'c\" #d"
    job, output = submit(tmp_path, f"run.dir={name}", "slurm.nodes=2", "task.does=pause", "data.workers=1")
    until(Path("troubled").exists)
    shutil.rmtree("mine/recipe")  # The job runs what was frozen.
    run("scancel", "--signal=USR1", job)
    Path("go").touch()
    assert ended(job) == (0, 1), output.read_text()
    assert output.read_text().count("gacc: requeueing") == 1
    assert "Traceback" not in output.read_text()
    assert steps(tmp_path / name) == ALL_STEPS
    assert weights(tmp_path / name) == undisturbed(tmp_path, 2)
    assert not Path("planted").exists()


def test_a_job_saves_and_requeues_before_its_time_limit(tmp_path):
    keys = ["slurm.time=2", "slurm.signal_s=110", "train.steps=1e8", "task.does=dawdle"]
    job, output = submit(tmp_path, "run.dir=run", *keys)
    until(lambda: "Restarts=1" in run("scontrol", "show", "job", job), ASKING_S)
    assert "gacc: requeueing" in output.read_text()
    assert checkpoints(tmp_path / "run")


def test_an_early_stop_is_not_requeued_and_does_not_train_on(tmp_path):
    """A signal in the update before the last evaluation requeues the job once, with its patience nearly spent."""
    keys = ["run.dir=run", "slurm.nodes=2", "optimizer.lr=0", "eval.every=1", "eval.patience=3", "task.does=SIGUSR1"]
    for restarts in (1, 0):
        job, output = submit(tmp_path, *keys)
        assert ended(job) == (0, restarts), output.read_text()
        assert steps(tmp_path / "run") == [1, 2, 3, 4]
        assert "no new best eval_loss in 3" in output.read_text()


def test_a_python_script_trains_twice_under_srun(tmp_path):
    calls = (f"train({[*recipe(tmp_path), f'run.dir={name}']})" for name in ("first", "second"))
    Path("script.py").write_text("\n".join(["from gacc.launcher import train", *calls]))
    job = run("sbatch", "--parsable", "-N2", f"--wrap=srun {sys.executable} script.py")
    assert ended(job) == (0, 0), log(job)
    assert weights(tmp_path / "first") == weights(tmp_path / "second") == undisturbed(tmp_path, 2)


def test_a_users_script_resumes_after_a_signal_to_one_rank(tmp_path):
    job = sbatch(tmp_path, "-N2", "task.does=SIGUSR1", "checkpoint.keep=null")
    assert ended(job) == (0, 1), log(job)
    (folder,) = (tmp_path / "runs").iterdir()
    assert checkpoints(folder) == [4, 8]
    assert weights(folder) == undisturbed(tmp_path, 2)


@pytest.mark.parametrize(("command", "restarts"), [("scancel", 0), ("scontrol requeue", 1)])
def test_slurms_own_sigterm_saves_and_adds_no_requeue(tmp_path, command, restarts):
    """The second is what preemption does."""
    job, output = submit(tmp_path, "run.dir=run", "slurm.nodes=2", "task.does=pause", "train.steps=300")
    until(Path("troubled").exists)
    run(*command.split(), job)
    until(lambda: "CANCELLED" in output.read_text())
    time.sleep(1)  # srun gets the signal too, and must leave its tasks their time.
    Path("go").touch()
    assert ended(job)[1] == restarts
    assert "gacc: requeueing" not in output.read_text()
    assert checkpoints(tmp_path / "run")[0] < 300, output.read_text()
    assert (steps(tmp_path / "run")[-1] == 300) == bool(restarts)


def test_a_sweep_is_an_array_whose_trials_requeue_alone(tmp_path):
    job, output = submit(tmp_path, "-m", "task.does=null,SIGUSR1", "run.dir=run", "slurm.setup=touch set-up")
    ended(job)
    assert [ended(f"{job}_{trial}") for trial in (0, 1)] == [(0, 0), (0, 1)]
    assert [read_config(tmp_path / f"run/{trial}/config.yaml").task.does for trial in (0, 1)] == [None, "SIGUSR1"]
    assert weights(tmp_path / "run/0") == weights(tmp_path / "run/1")
    assert len(list(output.parent.glob(output.name))) == 2
    assert Path("set-up").exists()


@pytest.mark.parametrize(
    ("does", "message"),
    [
        ("SIGKILL", "rank 1 was killed by SIGKILL"),
        ("pause", "rank 1 stalled"),
        ("kill_launcher", "rank 1 stalled or died"),
    ],
)
def test_trouble_on_the_other_node_is_named_once(tmp_path, does, message):
    job = sbatch(tmp_path, "-N2", f"task.does={does}", "launch.timeout_s=4", "run.dir=run")
    status, restarts = ended(job)
    assert status and not restarts
    assert message in (tmp_path / "run/logs/gacc.log").read_text()
    assert (log(job).count("gacc: error"), message in log(job), "gloo" in log(job)) == (1, True, False), log(job)
    assert all(map(is_gone, rank_pids(tmp_path)))


def test_all_nodes_restart_together(tmp_path):
    job = sbatch(tmp_path, "-N2", "task.does=SIGKILL", "launch.max_restarts=1", "checkpoint.every=1", "run.dir=run")
    assert (ended(job), log(job).count("gacc: restart")) == ((0, 0), 1), log(job)
    assert weights(tmp_path / "run") == undisturbed(tmp_path, 2)


def test_bad_input_ends_every_task_with_status_2(tmp_path):
    job = sbatch(tmp_path, "-N2", "sharding.group_size=3")
    assert (ended(job), log(job).count("does not divide")) == ((2, 0), 1), log(job)
    job = sbatch(tmp_path, "-N2", "task.lroa=4", "run.dir=deep/run")
    assert ended(job) == (2, 0) and not Path("runs").exists() and not Path("deep").exists(), log(job)


def test_a_job_that_slurm_refuses_leaves_nothing(tmp_path):
    result = gacc("submit", *recipe(tmp_path), "run.dir=run", "slurm.partition=a --nodes=2", cwd=tmp_path)
    assert (result.status, "a --nodes=2" in result.err) == (2, True), result.err
    assert not Path("run").exists()


@pytest.mark.parametrize(("before", "ranks"), [("srun", 2), ("", 1)])
def test_a_job_submitted_from_an_interactive_shell(tmp_path, before, ranks):
    line = shlex.join([*COMMAND, "train", *recipe(tmp_path)])
    Path("job.sbatch").write_text(f"#!/bin/sh\n{before} {line}\n")
    in_a_pty_shell("sbatch --parsable -N2 job.sbatch >job")
    assert ended(job := Path("job").read_text().strip()) == (0, 0), log(job)
    assert sorted(mark.name.rpartition("-")[0] for mark in tmp_path.glob("rank-*")) == [
        f"rank-{n}-of-{ranks}" for n in range(ranks)
    ]


def in_a_pty_shell(line):
    ours, theirs = pty.openpty()
    try:
        script = f'[ "$SLURM_PROCID" != 0 ] || {line}; true'
        subprocess.run(["srun", "--pty", "-n2", "sh", "-c", script], stdin=theirs, stdout=theirs, check=True)
    finally:
        os.close(ours)
        os.close(theirs)


def test_the_interactive_shell_itself_trains_alone(tmp_path):
    in_a_pty_shell(shlex.join([*COMMAND, "train", *recipe(tmp_path), "run.dir=run"]) + " >log 2>&1")
    assert steps(tmp_path / "run") == ALL_STEPS and len(rank_pids(tmp_path)) == 1


def test_the_config_beats_sbatch_variables_and_the_script_requeues_for_a_container(tmp_path, monkeypatch):
    """The ranks get a container's variables and no SLURM programs, and need one that `slurm.setup` exports."""
    for name, value in {"PARTITION": "other", "TIMELIMIT": "1", "NO_REQUEUE": "1", "EXPORT": "NONE"}.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    Path("container").write_text(
        "#!/bin/sh -u\nexport PATH=$INSIDE RANK=$SLURM_PROCID "
        'WORLD_SIZE=$SLURM_STEP_NUM_TASKS LOCAL_RANK=0\nexec "$@"\n'
    )
    Path("container").chmod(0o755)
    Path("setup").write_text('export INSIDE=/nowhere\nsrun() { command srun "$1" "$2" ./container "${@:3}"; }\n')
    keys = ["slurm.partition=debug", "slurm.time=30", "slurm.nodes=2", "slurm.setup=. ./setup", "run.dir=run"]
    job, output = submit(tmp_path, *keys, "task.does=SIGUSR1", "--no-plan")
    assert ended(job) == (0, 1), output.read_text()
    assert "left to its batch script" in output.read_text() and steps(tmp_path / "run") == ALL_STEPS
    assert "TimeLimit=00:30:00" in run("scontrol", "show", "job", job)


def test_an_interrupted_job_stays_stopped(tmp_path):
    job, output = submit(tmp_path, "run.dir=run", "task.does=SIGINT", "--no-plan")
    assert ended(job) == (75, 0), output.read_text()
