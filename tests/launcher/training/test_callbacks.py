import os
import signal

import numpy as np
import pytest
import torch

from gacc.launcher.errors import InputError
from tests import trouble
from tests.cli import gacc_forked, gacc_here
from tests.launcher.checkpoint.runs import go, go_each, log, names, rows
from tests.ranks import train_each


class Diary:
    """Counts its calls in state of several kinds, and does `acts` on the last rank."""

    def __init__(self, acts=None):
        self.acts, self.state = acts or {}, {"updates": torch.zeros(2), "evaluations": np.float32(0)}

    def act(self, run, hook):
        if run.rank == run.ranks - 1 and (act := self.acts.get(f"{hook}{run.step}")):
            {
                "save": run.save,
                "stop": lambda: run.stop("enough"),
                "signal": lambda: os.kill(os.getpid(), signal.SIGUSR1),
                "break": lambda: setattr(self, "is_broken", True),
                "odd": lambda: self.state.update(odd=run),
            }[act]()

    def on_start(self, run):
        run.log(start=self.state["updates"][0])
        self.act(run, "start")

    def on_update(self, run, row):
        self.state["updates"] += 1
        size = run.call(lambda model: sum(p.square().sum() for p in model.parameters()))
        run.log(updates=self.state["updates"][0], doubled=2 * row["loss"], size=size, **{f"rank{run.rank}": run.rank})
        self.act(run, "update")

    def on_eval(self, run, row):
        self.state["evaluations"] += 1
        run.log(evaluations=self.state["evaluations"], has_folder=(run.folder / "config.yaml").exists())
        self.act(run, "eval")

    def on_end(self, run):
        run.log(last=max(int(path.name[5:]) for path in run.folder.glob("checkpoints/step-*")))

    def state_dict(self):
        return self.absent if hasattr(self, "is_broken") else self.state

    def load_state_dict(self, state):
        self.state = state


def diary(**acts):
    keys = {"callbacks.diary._target_": f"{__name__}.Diary", "callbacks.diary.acts": acts}
    return keys | {"task.held_out": 3, "eval.every": 2, "train.steps": 6, "checkpoint.keep": None}


def column(folder, name):
    return [row[name] for row in rows(folder) if name in row]


def test_hooks_log_and_keep_their_state_across_a_resume_on_another_layout(tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    go_each(3, [(whole, diary() | {"sharding.stage": 3}), (parts, diary() | {"train.steps": 4})])
    go(1, parts, diary())
    for folder in whole, parts:
        assert column(folder, "updates") == [1, 2, 3, 4, 5, 6]
        assert column(folder, "evaluations") == [1, 2, 3] and all(column(folder, "has_folder"))
        assert column(folder, "doubled") == [2 * loss for loss in column(folder, "loss")]
    assert (column(parts, "start"), column(parts, "last")) == ([0, 4], [4, 6])
    assert column(whole, "rank2") == [2] * 6
    assert column(whole, "size") == pytest.approx(column(parts, "size"), rel=1e-5)
    assert len(set(column(whole, "size"))) == 6


def test_a_save_or_a_stop_that_one_rank_asks_for_is_made_by_all_at_that_step(tmp_path):
    keys, by_eval, at_start = (
        diary(update1="save", eval2="save", update3="stop"),
        diary(eval4="stop"),
        diary(start0="stop"),
    )
    runs = [(tmp_path / "a", keys), (tmp_path / "a", keys), (tmp_path / "b", by_eval), (tmp_path / "c", at_start)]
    outcomes = go_each(3, [*runs, runs[-1]])
    assert [(each.step, each.stop_reason, each.finished) for each in outcomes] == [
        (step, "callback", True) for step in (3, 3, 4, 0, 0)
    ]
    assert outcomes[1].lines["ended by"] == "callbacks.diary: enough"
    assert names(tmp_path / "a") == ["step-1", "step-2", "step-3"]
    assert column(tmp_path / "a", "evaluations") == [1, 2]
    assert go(1, tmp_path / "a", diary()).step == 6


def heed_signals(_):
    from gacc.launcher.cluster import signals

    signal.signal(signal.SIGUSR1, lambda number, _: signals._received.add(number))


def test_the_evaluation_that_a_signal_left_out_may_stop_the_run_and_give_the_best(tmp_path):
    keys = diary(update1="signal", eval2="stop") | {"checkpoint.keep_best": True}
    assert go(2, tmp_path, keys, heed_signals).stop_reason == "signal"
    for outcome in go_each(1, [(tmp_path, keys)] * 2):
        assert (outcome.step, outcome.stop_reason, outcome.scores["evaluations"]) == (2, "callback", 1)
    assert column(tmp_path, "evaluations") == [1]


class Probing:
    def on_update(self, run, row):
        run.log(training=run.call(lambda model: any(module.training for module in model.modules())))
        run.model.eval()


def test_a_hook_that_runs_the_model_or_calls_eval_does_not_change_training():
    keys = {"task.dropout": 0.5}
    plain, probed = train_each(1, [keys, keys | {"callbacks.p._target_": f"{__name__}.Probing"}])
    assert probed.column("loss") == plain.column("loss") and not any(probed.column("training"))


def test_a_reference_to_the_run_folder_is_refused():
    result = gacc_here("train", "+recipe=bert", "callbacks.c._target_=mine.C", "callbacks.c.out=${run.dir}/x")
    assert result.status == 2 and "join that to run.folder" in result.err


def test_a_skipped_attempt_calls_no_hook(tmp_path):
    keys = {key: value for key, value in diary().items() if key != "task.held_out"}
    go(1, tmp_path, keys | {"task._target_": "tests.toys.Poisoned", "task.bad": [8]})
    assert column(tmp_path, "updates") == [1, 2, 3, 4, 5, 6] and len(column(tmp_path, "skipped")) == 7


def test_state_that_cannot_be_stored_costs_no_checkpoint(tmp_path):
    keys = diary(update1="odd")
    renamed = {key.replace("callbacks.diary", "callbacks.new"): value for key, value in keys.items()}
    _, refused, _ = go_each(1, [(tmp_path, keys | {"train.steps": 2}), (tmp_path, keys), (tmp_path, renamed)])
    assert refused.status == 2 and "The state of callbacks.diary could not be stored" in str(refused)
    assert "goes without the state_dict() of callbacks.diary" in log(tmp_path)
    go(1, tmp_path / "raises", diary(update1="break"))
    assert "which raised AttributeError" in log(tmp_path / "raises") and names(tmp_path / "raises") == ["step-6"]
    assert "no state for callbacks.new, which starts anew" in log(tmp_path)


def hooked(**methods):
    return type("Hooked", (), methods)


Misspelt = hooked(on_start=lambda self, run: None, on_updtae=lambda self, run, row: None)
Joined = hooked(on_start=lambda self, run: None, oneval=lambda self, run, row: None)
Lightning = hooked(on_train_batch_end=lambda *_: None)
Hookless = hooked(after_step=lambda *_: None)
Rowless = hooked(on_update=lambda self, run: None)
Forgetful = hooked(on_end=lambda *_: None, state_dict=lambda self: {})
Opaque = hooked(on_end=lambda *_: None, state_dict=lambda self: {"f": print}, load_state_dict=lambda *_: None)
Wordy = hooked(on_start=lambda self, run: run.log(note="text"))
Clashing = hooked(on_start=lambda self, run: run.log(step=1))


def test_slips_are_named_before_any_update(tmp_path):
    cases = {
        "Misspelt": "callbacks.mine has on_updtae, which is no hook. Did you mean on_update?",
        "Joined": "Did you mean on_eval?",
        "Lightning": "Valid: on_start(run), on_update(run, row), on_eval(run, row), on_end(run).",
        "Hookless": "has no hook",
        "Rowless": "must take (self, run, row)",
        "Forgetful": "has only state_dict",
        "Opaque": "cannot be saved",
        "Wordy": "The note that callbacks.mine logs is a str",
        "Clashing": "logs step, which the row has already",
    }
    runs = [(tmp_path, {"callbacks.mine._target_": f"{__name__}.{name}"}) for name in cases]
    *errors, unknown = go_each(1, [*runs, (tmp_path, diary() | {"callbacks.diary.act": 1})])
    for error, message in zip(errors, cases.values(), strict=True):
        assert isinstance(error, InputError) and message in str(error)
    assert "Did you mean callbacks.diary.acts?" in str(unknown)
    assert not rows(tmp_path)


_FAULTY = """
class Faulty:
    def __init__(self, at):
        self.at = at

    def on_update(self, run, row):
        if (run.step, run.rank) == (self.at, 1):
            self.divide(row["loss"])

    def divide(self, loss):
        return loss / 0
"""


def test_an_exception_ends_every_rank_shows_the_users_frames_and_leaves_the_checkpoint(tmp_path):
    line = ["train", *trouble.recipe(tmp_path), "launch.nproc=2", "checkpoint.every=2", "run.dir=run"]
    (tmp_path / "mine/faulty.py").write_text(_FAULTY)
    result = gacc_forked(*line, "callbacks.f._target_=faulty.Faulty", "callbacks.f.at=5", cwd=tmp_path)
    assert result.status == 1 and "callbacks.f.on_update failed on rank 1, at step 5" in result.err
    frames = [each for each in result.err.splitlines() if each.startswith("  File")]
    assert [each.rpartition(" in ")[2] for each in frames] == ["on_update", "divide"]
    assert all(map(trouble.is_gone, trouble.rank_pids(tmp_path)))
    assert trouble.checkpoints(tmp_path / "run") == [2, 4]
    assert gacc_forked("train", "run.dir=run", "callbacks.f=null", cwd=tmp_path).status == 0
    assert trouble.steps(tmp_path / "run") == list(range(1, 9))
