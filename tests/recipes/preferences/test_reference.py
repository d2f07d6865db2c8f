"""The reference: where its values come from, and that they are computed once and kept."""

import contextlib
import functools
import math
import os
import shutil
import signal

import pytest

pytest.importorskip("peft")

from gacc.launcher.cluster import watchdog
from gacc.launcher.training import reference_pass, starting_weights
from gacc.launcher.training.evaluation import score
from gacc.recipes.objectives.replies import ReplyObjective
from tests import families, preferences
from tests.launcher.checkpoint.runs import ALONE, go, go_each, log, names, rows
from tests.ranks import configure, train_each
from tests.recipes.samples import edit_weights, write_rows
from tests.recipes.sft import jobs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return preferences.write(tmp_path_factory.mktemp("model"), "llama")


def computed(run):
    return [int(line.split(" replies")[0].split()[-1]) for line in log(run).splitlines() if "Computed the ref" in line]


def test_the_first_loss_is_ln_2_in_any_precision(source):
    keys = preferences.keys_of("dpo", source) | {"train.steps": 1}
    cases = [{"precision": "bf16"}, {"precision": "bf16", "sharding.stage": 3, **jobs.LORA}, {"precision": "fp16"}]
    cases += [{"precision": "bf16", "parallel.context": 2, "activation_checkpointing": "selective"}]
    for result in train_each(2, [keys | case for case in cases]):
        assert result.column("loss")[0] == pytest.approx(math.log(2), abs=1e-7)
        assert result.column("reward_margin")[0] == 0


@pytest.mark.parametrize(("first_method", "method"), [("whole", "whole"), ("whole", "LoRA"), ("LoRA", "LoRA")])
def test_it_is_the_sft_run_that_dpo_starts_from(source, tmp_path, first_method, method):
    sft, run, whole = tmp_path / "sft", tmp_path / "run", tmp_path / "whole"
    keys = preferences.keys_of("dpo", source) | families.METHODS[method] | {"checkpoint.init_from": str(sft)}
    before = jobs.keys_of(source) | families.METHODS[first_method]
    # The SFT run goes on meanwhile, and the lengthened run must still take the checkpoint that it started from.
    go_each(
        1,
        [
            (sft, before),
            (whole, keys),
            (run, keys | {"train.steps": 1}),
            (sft, before | {"train.steps": 4, "checkpoint.keep": 2}),
        ],
    )
    assert go(2, run, keys | {"sharding.stage": 3}).step == 3
    found, wanted = ([row["loss"] for row in rows(each) if "loss" in row] for each in (run, whole))
    assert found == pytest.approx(wanted, abs=1e-5) and found[0] == pytest.approx(math.log(2))
    if method == "whole":
        start = families.export(sft / "checkpoints/step-3", "../../merged")
        shutil.copytree(source, start, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
        assert preferences.gap(whole, preferences.plain("dpo", start)) < 1e-4


def _stop_in_the_pass(number, world):
    """Signals this process in the forward after those of the first update and the evaluation data."""
    reference_pass.KEEP_SECONDS = 0
    log_probs, calls = ReplyObjective.log_probs, []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == 3:
            if number != signal.SIGKILL:
                reference_pass.signals.stop_requested = lambda: True
            else:
                os.kill(os.getpid(), number)
        return log_probs(*arguments)

    ReplyObjective.log_probs = counted


@pytest.mark.parametrize(("number", "kept"), [(signal.SIGKILL, 18), (signal.SIGTERM, 28)])
def test_its_values_survive_a_kill_and_are_computed_once(source, tmp_path, number, kept):
    keys = preferences.keys_of("dpo", source) | {"train.steps": 12, "data.shuffle": True}
    with contextlib.suppress(RuntimeError):
        assert not go(1, tmp_path, keys, functools.partial(_stop_in_the_pass, number)).finished
    assert go(2, tmp_path, keys).step == 12
    assert go(1, tmp_path, keys | {"train.steps": 20}).step == 20
    assert computed(tmp_path)[-1] == 2 * (17 + 4) - kept
    assert sum(path.stat().st_size for path in (tmp_path / "reference").iterdir()) == 16 * 2 * (17 + 4)


def test_values_of_another_model_or_of_a_damaged_file_are_never_used(source, tmp_path):
    model, run = shutil.copytree(source, tmp_path / "model"), tmp_path / "run"
    keys = preferences.keys_of("dpo", model)
    go(1, run, keys | {"train.steps": 1})
    shutil.rmtree(run / "checkpoints")
    edit_weights(model, lambda weights: {name: 1.01 * x for name, x in weights.items()})
    go_each(1, [(run, keys | {"train.steps": 2}), (tmp_path / "whole", keys)])
    kept, _ = (run / "reference").iterdir()
    kept.write_bytes(kept.read_bytes()[:-1] + b"\1")
    go(1, run, keys)
    assert "is damaged" in log(run) and rows(run)[0]["reward_margin"] == 0
    assert rows(run)[-1] == pytest.approx(rows(tmp_path / "whole")[-1], abs=1e-5)

    other = write_rows(tmp_path / "other.jsonl", preferences.pairs(3, seed=5))
    scored = keys | {"run.dir": str(run), "task.data": keys["task.data"] | {"eval_path": other}}
    assert abs(score(configure(scored), ALONE).scores["reward_chosen"]) > 1e-3

    (model / "model.safetensors").unlink()
    assert score(configure(keys | {"run.dir": str(run)}), ALONE).scores["eval_loss"] == rows(run)[-1]["eval_loss"]
    error = go(1, run, keys | {"train.steps": 4})
    assert "have changed or are gone. Restore the files of model.pretrained" in str(error) and "step-3" in names(run)


def test_a_wrong_metric_is_refused_before_the_bulk_of_the_pass(source, tmp_path):
    error = go(1, tmp_path, preferences.keys_of("dpo", source) | {"eval.metric": "reward_acuracy"})
    assert "Did you mean reward_accuracy" in str(error)
    assert sum(path.stat().st_size for path in (tmp_path / "reference").iterdir()) == 16 * 2 * (5 + 4)


def test_skipped_updates_a_mix_and_a_branch_get_their_values(source, tmp_path):
    keys = preferences.keys_of("kto", source) | {"data.shuffle": True, "ema.decay": 0.5}
    path = keys["task.data"]["path"]
    mix = {"a": {"path": path, "weight": 3}, "b": {"path": str(source / "replies-eval.jsonl")}}
    keys["task.data"] = keys["task.data"] | {"path": None, "eval_path": None, "mix": mix}
    skipping = {"precision": "fp16", "scaler": "dynamic", "scaler.scale": 2.0**21, "scaler.max_scale": 2.0**21}
    trunk, branch, whole, skips = (tmp_path / name for name in ("trunk", "branch", "whole", "skips"))
    runs = [(trunk, keys | {"train.steps": 2}), (branch, keys | {"checkpoint.branch_from": str(trunk)}), (whole, keys)]
    assert [outcome.step for outcome in go_each(2, [*runs, (skips, keys | skipping)])] == [2, 3, 3, 3]
    assert rows(branch)[-1] == pytest.approx(rows(whole)[-1], abs=1e-6) and computed(branch)[0] <= 10
    assert any(row.get("skipped") for row in rows(skips)) and len(computed(skips)) > 1


def test_weights_that_were_trained_with_no_reference_become_it(source, tmp_path):
    keys = preferences.keys_of("dpo", source)
    first = preferences.keys_of("simpo", source) | {"train.steps": 1}
    trunk, branch = tmp_path / "trunk", tmp_path / "branch"
    keys |= {"checkpoint.branch_from": str(trunk)}
    outcomes = go_each(1, [(trunk, first), (branch, keys | {"train.steps": 2}), (branch, keys)])
    assert [outcome.step for outcome in outcomes] == [1, 2, 3]
    losses = {row["step"]: row["loss"] for row in rows(branch) if "loss" in row}
    assert losses[2] == pytest.approx(math.log(2)) and losses[3] != pytest.approx(math.log(2))
    assert "those of step 1 are the reference" in log(branch) and len(computed(branch)) == 2


def test_the_watchdog_times_the_pass_and_not_the_loading_of_the_starting_weights(source, tmp_path):
    keys = preferences.keys_of("dpo", source)
    go(1, tmp_path, keys | {"train.steps": 1})
    assert go(1, tmp_path, keys, _assert_what_is_timed).step == 3
    assert len(computed(tmp_path)) == 2


def _assert_what_is_timed(world):
    def checked(function, is_timed):
        def call(*arguments):
            assert watchdog._is_clock_running == is_timed
            return function(*arguments)

        return call

    reference_pass.ReferencePass._compute = checked(reference_pass.ReferencePass._compute, True)
    starting_weights._load = checked(starting_weights._load, False)
