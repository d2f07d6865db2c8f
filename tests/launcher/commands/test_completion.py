import os
import pty
import select
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cli import gacc_here, line_recipe
from tests.run_folders import write_run


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line_recipe(tmp_path)
    write_run("runs/sweep/0")
    Path("my.txt").touch()


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("co", "compare completion"),
        ("-cd mine tr", "train"),
        ("completion ", "bash fish zsh"),
        ("submit --d", "--dry-run"),
        ("runs --", "--help --json"),
        ("train --cfg ", "all hydra job"),
        ("export --dtype=f", "--dtype=fp16 --dtype=fp32"),
        ("tune --budget ", ""),
        ("train --from ", "latest mine/ my.txt runs/"),
        ("train --config-dir m", "mine/"),
        ("train +", "+recipe="),
        ("train --config-dir=mine +recipe=li", "+recipe=line"),
        ("train +recipe=li", ""),
        ("train opt", "optimizer. optimizer="),
        ("train -m optimizer=sgd,l", "optimizer=sgd,lamb"),
        ("train ++optimizer.mo", "++optimizer.momentum="),
        ("train sharding.embeddings=", "sharding.embeddings=auto sharding.embeddings=false sharding.embeddings=true"),
        ("train data.mix.web.p", "data.mix.web.path="),
        ("train data.mix.web.path=m", "data.mix.web.path=mine/ data.mix.web.path=my.txt"),
        ("train seed=", ""),
        ("eval run.dir=", "run.dir=latest run.dir=mine/ run.dir=runs/ run.dir=runs/sweep/0"),
        ("train checkpoint.init_from=latest/checkpoints/", "checkpoint.init_from=latest/checkpoints/step-2"),
        ("compare latest runs/", "runs/sweep/"),
        ("export --plain l", "latest"),
        ("export latest ", "mine/ runs/"),
        ("train run.dir='nowhere/", ""),
    ],
)
def test_what_is_offered(line, wanted):
    done = gacc_here("completion", "fish", f"--line=gacc {line}")
    assert (done.status, done.err) == (0, "")
    assert done.out.split() == wanted.split()


@pytest.mark.parametrize(
    "shell", [["bash", "--norc"], ["zsh", "-f"], ["fish", "--no-config"]], ids=lambda argv: argv[0]
)
def test_tab_in_a_real_shell(tmp_path, shell):
    if shutil.which(shell[0]) is None:
        pytest.skip(f"needs {shell[0]}")
    write_run("odd/a:b=$(touch run) it's")
    Path("argparse.py").write_text("open('run', 'w')")
    Path("script").write_text(gacc_here("completion", shell[0]).out)
    define = "function gacc; printf '[%s]' $argv; end" if shell[0] == "fish" else "gacc() { printf '[%s]' \"$@\"; }"
    typed = (
        f"source ./script; {define}\ngacc train +recipe=cla\trun.dir=odd/a:b=\\$\\(touch\t--cf\tx=nowhere/\t; exit\n"
    )
    ours, theirs = pty.openpty()
    env = os.environ | {"HOME": str(tmp_path), "TERM": "dumb"}
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen([*shell, "-i"], env=env, preexec_fn=lambda: os.login_tty(0), **streams) as process:
        screen = os.read(ours, 4096)  # The first prompt.
        os.write(ours, typed.encode())
        while (is_ready := select.select([ours], [], [], 0.05)[0]) or process.poll() is None:
            screen += os.read(ours, 4096) if is_ready else b""
    os.close(ours)
    os.close(theirs)
    assert b"[train][+recipe=classify][run.dir=odd/a:b=$(touch run) it's][--cfg][x=nowhere/]" in screen, screen
    assert not Path("run").exists()
