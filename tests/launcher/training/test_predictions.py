"""`predict` and `score`, and the keys that follow a score: the best checkpoint, patience and `gacc export`."""

import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from gacc.launcher.checkpoint import directory
from gacc.launcher.data.mix import Mix, Source
from gacc.launcher.errors import InputError
from tests import ranks
from tests.cli import gacc_forked, gacc_here
from tests.launcher.checkpoint.runs import ALONE, go, go_each, log, names, rows

VALUES = [0.3, -1.25, 2.5, 0.3, 7.0, -0.5, 1.0]
LABELS = [1, 0, 0, 0, 1, 1, 1]


class Part(nn.Module):
    def __init__(self, task, layer, is_last):
        super().__init__()
        self.task, self.layer, self.is_last = [task], layer, is_last

    def forward(self, hidden, batch):
        hidden = self.layer(batch["x"] if hidden is None else hidden)
        return hidden.float().square().sum() if self.is_last else hidden


class LastPart(Part):
    def predict(self, hidden, batch):
        return self.task[0].columns(self.layer(hidden), batch)


class Ranked:
    """Its predictions pass through the model, and come out as `VALUES` whatever the weights are."""

    def __init__(self, slip=None, mixed=False):
        self.slip, self.mixed, self.calls = slip, mixed, [True, False]

    def model(self):
        return nn.ModuleList([nn.Linear(1, 4), nn.Linear(4, 1)])

    def dataset(self, split):
        return Mix({"a": Source(range(3), 5), "b": Source(range(3, 7))}) if self.mixed else range(7)

    def collate(self, samples, seeds):
        return {"index": torch.tensor(samples), "x": torch.tensor([[VALUES[i]] for i in samples])}

    def count(self, batch):
        return len(batch["x"])

    def loss(self, model, batch):
        return model[1](model[0](batch["x"])).float().square().sum()

    def stages(self, model, count):
        return [Part(self, model[0], False), (Part if self.slip == "stage" else LastPart)(self, model[1], True)]

    def predict(self, model, batch):
        return self.columns(model[1](model[0](batch["x"])), batch)

    def columns(self, output, batch):
        columns = {"index": batch["index"], "value": (0 * output + batch["x"])[:, 0], "low": output.bfloat16()}
        return {
            "rows": columns | {"value": columns["value"].repeat(2)},
            "mean": columns | {"value": output.mean()},
            "list": columns | {"value": output.tolist()},
            "tensor": output,
            "ragged": columns | {"value": output.expand(-1, len(output))},
        }.get(self.slip, columns)

    def score(self, outputs):
        assert outputs["low"].dtype == torch.float32
        values, indices = outputs["value"].double().numpy(), outputs["index"].tolist()
        if len(set(labels := [LABELS[i] for i in indices])) < 2:
            raise ValueError("only one class")
        wins = np.sign(values[np.array(labels) == 1, None] - values[np.array(labels) == 0])
        scores = {"auc": (wins + 1).sum() / (2 * wins.size), "median": np.median(values)}
        if self.slip == "typo" or (self.slip == "later" and self.calls.pop()):
            outputs["valeu"]
        scores["order"] = torch.tensor(int("".join(map(str, indices))))
        return {"loss": {"loss": 1.0}, "vector": {"auc": values}, "number": 0.5}.get(self.slip, scores)


class Measured(Ranked):
    def length(self, sample):
        return 1 + sample * 5 % 7


RANKED = {"task._target_": f"{__name__}.Ranked", "train.steps": 1}
EXACT = {
    "eval_auc": 7.5 / 12,
    "eval_median": statistics.median(np.float32(VALUES).tolist()),
    "eval_order": 123456,
}


def scores(result):
    return {name: result.rows[-1][name] for name in EXACT}


def test_seven_rows_on_three_ranks_are_scored_exactly_and_in_order():
    from sklearn.metrics import roc_auc_score  # Here, so that no rank spends seconds on importing it.

    assert roc_auc_score(LABELS, VALUES) == pytest.approx(EXACT["eval_auc"], abs=1e-15)
    cases = [{"sharding.stage": stage, "batch.size": 5, "accumulation.micro_batch": 1} for stage in range(4)]
    cases += [{"batch.size": 1, "sharding.stage": 3, "eval.metric": "eval_auc", "eval.mode": "max"}]
    cases += [{"task._target_": f"{__name__}.Measured"}, {"task.mixed": True}, {"data.workers": 1, "ema.decay": 0.5}]
    results = ranks.train_each(3, [RANKED | case for case in cases])
    assert [scores(result) for result in results] == [EXACT] * len(cases)
    assert results[-1].rows[-1]["eval_ema_auc"] == EXACT["eval_auc"]


def test_so_they_are_in_a_pipeline(tmp_path):
    keys = RANKED | {"pipeline.stages": 2, "batch.size": 3, "sharding.stage": 3}
    sound, lacking = go_each(4, [(tmp_path / "a", keys), (tmp_path / "b", keys | {"task.slip": "stage"})])
    assert {name: sound.scores[name] for name in EXACT} == EXACT
    assert "its last pipeline stage needs predict" in str(lacking)


def test_slips_are_named_before_any_update(tmp_path):
    cases = [
        ({"task.slip": "rows"}, "returned 14 rows for value, and the batch has 7 samples"),
        ({"task.slip": "mean"}, "returned one number for value"),
        ({"task.slip": "list"}, "returned a list for value"),
        ({"task.slip": "ragged", "accumulation.steps": 2}, "rows of the shape (4,) in one batch and (3,)"),
        ({"task.slip": "loss"}, "score loss would replace eval_loss"),
        ({"task.slip": "vector"}, "score auc is of shape (7,)"),
        ({"task.slip": "number"}, "score returned a float"),
        ({"eval.metric": "auc"}, "Did you mean eval_auc? Valid: eval_loss, eval_auc, eval_median, eval_order."),
        ({"eval.metric": "eval_ema_loss"}, "is not a field of the eval rows"),
        ({"task._target_": "tests.toys.Awkward", "eval.every": 1, "eval.patience": 1}, "dataset('eval') has no"),
    ]
    for error, (_, message) in zip(go_each(1, [(tmp_path, RANKED | k) for k, _ in cases]), cases, strict=True):
        assert isinstance(error, InputError) and message in str(error)
    assert not rows(tmp_path)
    with pytest.raises(InputError, match=r"without eval\.every"):
        ranks.configure({"eval.patience": 2})


class Scorer(Ranked):
    def __getattribute__(self, name):
        return super().__getattribute__("absent" if name == "predict" else name)


def test_a_score_that_fails_does_so_at_the_start_or_after_a_save_and_helpers_of_those_names_only_warn(tmp_path):
    cases = {
        slip: RANKED | {"task.slip": slip, "train.steps": 3, "eval.every": 2} for slip in ("typo", "later", "tensor")
    }
    cases["alone"] = RANKED | {"task._target_": f"{__name__}.Scorer"}
    typo, later, helpers, _ = go_each(2, [(tmp_path / name, keys) for name, keys in cases.items()])
    assert "KeyError: 'valeu'" in str(typo) and "launcher/training/predictions" not in str(typo)
    assert not rows(tmp_path / "typo")
    assert str(later) == str(typo) and names(tmp_path / "later") == ["step-2"]
    assert list(helpers.scores) == ["eval_loss"] and "its score is not called" in log(tmp_path / "tensor")
    assert "no predict(model, batch)" in log(tmp_path / "alone")


class Scripted:
    """Logs `mark` from a list, by the step."""

    def __init__(self, marks):
        self.marks = marks

    def on_eval(self, run, row):
        run.log(mark=float(self.marks[run.step - 1]))


def scripted(marks, **more):
    keys = {"task.held_out": 3, "train.steps": len(marks), "eval.every": 1, "eval.metric": "mark", "eval.mode": "max"}
    keys |= {"callbacks.s._target_": f"{__name__}.Scripted", "callbacks.s.marks": marks, "checkpoint.keep": 1}
    return keys | {key.replace("__", "."): value for key, value in more.items()}


MARKS = [1, "nan", 5, 5, 4, 3, 9, 1, 1, 1, 1, 1]


def test_patience_survives_a_resume_and_the_stop_holds_until_it_is_raised(tmp_path):
    keys = scripted(MARKS, eval__patience=3, checkpoint__keep_best=True)
    assert go(1, tmp_path, keys | {"train.steps": 5}).stop_reason == "finished"
    stopped, again, longer, other = go_each(
        2, [(tmp_path, keys | more) for more in ({}, {}, {"train.steps": 99}, {"optimizer.lr": 0.5})]
    )
    for outcome in stopped, again, longer:
        assert (outcome.step, outcome.stop_reason, outcome.stop_reason.status) == (6, "patience", 0)
    assert stopped.lines["best"] == "mark 5.0000, at step 3"
    assert "was ended by eval.patience, so this would change nothing" in str(other)
    assert [row["step"] for row in rows(tmp_path)] == [step for step in range(1, 7) for _ in "ab"]
    assert names(tmp_path) == ["step-3", "step-6"]
    assert go(1, tmp_path, keys | {"eval.patience": 4}).step == 11
    assert names(tmp_path) == ["step-11", "step-7"]


def test_the_closing_evaluation_of_a_shorter_run_costs_no_patience(tmp_path):
    keys = scripted([1] * 12, eval__patience=2, eval__every=2)
    assert [each.step for each in go_each(1, [(tmp_path, keys | {"train.steps": 3}), (tmp_path, keys)])] == [3, 6]


def test_a_sweep_ranks_trials_by_the_metric_and_under_patience_by_their_best(tmp_path):
    keys = scripted(MARKS, eval__patience=1, device="cpu") | {"callbacks.s.marks": "[5,4],[9,1]"}
    line = [f"{key}={value}" for key, value in keys.items()] + ["task._target_=tests.toys.Awkward"]
    result = gacc_forked("train", "-m", *line, f"run.dir={tmp_path}", cwd=Path(__file__).parents[3])
    *_, header, first, second = result.out.splitlines()
    assert header.endswith("mark") and first.endswith("5.0000") and second.endswith("9.0000 (best)"), result.err
    assert result.status == 0 and "stopped early" in first


def test_the_best_starts_again_under_another_mode_and_in_a_branch(tmp_path):
    keys, trunk = scripted(MARKS, eval__patience=3), tmp_path / "trunk"
    runs = [(trunk, keys), (tmp_path / "branch", keys | {"checkpoint.branch_from": str(trunk)})]
    outcomes = go_each(1, [*runs, (trunk, keys | {"eval.mode": "min"})])
    assert [outcome.step for outcome in outcomes] == [6, 10, 11]
    assert "The metric has changed (eval.mode max -> min)" in log(trunk)


def test_a_metric_that_no_callback_logs_is_named_at_the_first_evaluation_with_the_run_saved(tmp_path):
    error = go(2, tmp_path, scripted(MARKS, eval__metric="makr", eval__every=2))
    assert "Did you mean mark?" in str(error) and names(tmp_path) == ["step-2"]


def test_export_takes_the_best_checkpoint_and_the_average(tmp_path):
    kept, lost, out = tmp_path / "kept", tmp_path / "lost", tmp_path / "out"
    keys = scripted(MARKS[:5], ema__decay=0.5, checkpoint__keep_best=True)
    go_each(2, [(kept, keys), (lost, scripted(MARKS[:5]))])
    exported = []
    for flags, step in (((), 5), (("--best",), 3), (("--ema",), 5), (("--best", "--ema"), 3)):
        assert gacc_here("export", kept, out, *flags).status == 0
        reader = directory.open_path(kept / f"checkpoints/step-{step}", "", ALONE)
        exported.append(load_file(out / "model.safetensors")["zeros"].clone())
        assert torch.equal(exported[-1], reader.whole("zeros", "weights_ema" if "--ema" in flags else "weights"))
    assert len({weights.sum().item() for weights in exported}) == 4

    for source, flag, message in [
        (lost, "--best", "had its best mark, 5.0000, at step 3 and has no checkpoint of that"),
        (lost, "--ema", "was trained without ema.decay"),
        (kept / "checkpoints/step-5", "--best", "Name the run folder"),
    ]:
        result = gacc_here("export", source, out, flag)
        assert result.status == 2 and message in result.err
