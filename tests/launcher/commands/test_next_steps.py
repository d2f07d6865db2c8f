import shlex
from pathlib import Path

import pytest

from gacc.launcher.commands import next_steps
from gacc.launcher.report.records import Outcome
from tests.cli import gacc_here, line_recipe, without_progress


def last_command(text):
    program, *words = shlex.split(text.splitlines()[-1])
    assert program == "gacc"
    return words


@pytest.mark.parametrize("name", ["-my run", 'it\'s "a",b=${c} $(d)'])
def test_the_last_line_resumes_a_failed_run_and_then_exports_it(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert gacc_here(*line_recipe(tmp_path), "run.dir=first").status == 0
    Path("first").rename(name)
    resume = last_command(next_steps.to_resume(tmp_path / name))

    failed = gacc_here(*resume, "train.steps=3", "task.trouble=raise")
    assert failed.status == 1 and last_command(failed.err) == resume
    refused = gacc_here(*resume, "task.troubel=1")
    assert refused.status == 2 and "To resume" not in refused.err
    done = gacc_here(*resume, "task.trouble=null")
    assert "3 of 3" in done.out and "gacc generate" not in done.out
    assert gacc_here(*last_command(done.out)).status == 0 and Path("exports", name).is_dir()

    log = without_progress(Path(name, "logs/gacc.log").read_text())
    assert log.count(" INFO Started by ") == 4 and failed.err in log and log.endswith(done.out)


def test_a_start_that_fails_before_it_saves_its_config_is_resumed_with_its_own_keys(tmp_path, monkeypatch):
    def crash(*_):
        raise RuntimeError("planted")

    monkeypatch.chdir(tmp_path)
    assert gacc_here(*line_recipe(tmp_path), "run.dir=run").status == 0
    monkeypatch.setattr("gacc.launcher.training.run.restore", crash)
    failed = gacc_here("train", "run.dir=run", "train.steps=9")
    assert last_command(failed.err) == ["train", "train.steps=9", "run.dir=run"]
    assert "RuntimeError: planted" in Path("run/logs/gacc.log").read_text()


def test_the_commands_suit_the_model_and_replace_no_export(tmp_path, monkeypatch):
    def commands(*offers):
        outcome = Outcome(1, folder=tmp_path / "runs/a", offers=frozenset(offers))
        return [line.strip() for line in next_steps.after(outcome).splitlines()[1:]]

    monkeypatch.chdir(tmp_path)
    assert commands("chat", "adapter") == [
        "gacc chat runs/a",
        "gacc export runs/a exports/a",
        "gacc export runs/a adapters/a --adapter",
    ]
    Path("exports/a").mkdir(parents=True)
    assert commands("generate", "best") == [
        'gacc generate runs/a --best --prompt "Once upon a time"',
        "gacc export runs/a exports/a-2 --best",
    ]
