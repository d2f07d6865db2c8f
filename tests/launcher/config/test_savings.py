"""The ladder of speed settings that save memory."""

from dataclasses import replace

import pytest

from gacc.launcher.config.savings import Circumstances, ladder, overrides
from tests.ranks import configure

MICRO = "accumulation.micro_batch"
RECOMPUTE = "activation_checkpointing"
ONE_GPU = Circumstances(ranks=1, on_node=1, device="cuda")
EIGHT_GPUS = Circumstances(ranks=8, on_node=8, device="cuda")


def rungs(job, keys=None):
    return list(ladder(configure({"batch.size": 64} | (keys or {})), job))


def last(job, keys=None):
    return rungs(job, keys)[-1]


def test_the_cheapest_steps_come_first_and_each_rung_keeps_the_ones_before():
    assert [" ".join(overrides(rung)) for rung in rungs(ONE_GPU, {"batch.size": 4})] == [
        f"{MICRO}=2",
        f"{MICRO}=1",
        f"{MICRO}=1 {RECOMPUTE}=selective",
        f"{MICRO}=1 {RECOMPUTE}=true",
        f"{MICRO}=1 {RECOMPUTE}=true offload.activations=true",
        f"{MICRO}=1 {RECOMPUTE}=true offload.activations=true offload.optimizer=true",
    ]


def test_short_samples_are_recomputed_before_they_run_one_at_a_time():
    first_alone = next(rung for rung in rungs(replace(ONE_GPU, sample_tokens=128)) if rung.get(MICRO) == 1)
    assert first_alone[RECOMPUTE] is True


def test_a_cpu_offloads_nothing_and_one_rank_shards_nothing():
    assert last(replace(ONE_GPU, device="cpu")) == {MICRO: 1, RECOMPUTE: True}


def test_sharding_ends_at_stage_3_over_all_the_ranks_with_nothing_kept():
    keys = {"groups.hierarchical": True, "sharding.keep_gathered": "update"}
    setting = last(replace(EIGHT_GPUS, on_node=2), keys)
    assert [setting[f"sharding.{key}"] for key in ("stage", "group_size", "keep_gathered")] == [3, 8, "none"]


@pytest.mark.parametrize("key", [MICRO, RECOMPUTE, "sharding.stage", "offload.optimizer", "offload.activations"])
def test_a_key_that_the_user_set_stays(key):
    assert key in last(EIGHT_GPUS)
    assert key not in last(replace(EIGHT_GPUS, pinned={key}))


def test_offloading_activations_does_not_undo_the_users_choice_not_to_recompute():
    job = replace(ONE_GPU, pinned={RECOMPUTE})
    assert "offload.activations" not in last(job)
    assert "offload.activations" in last(job, {RECOMPUTE: "selective"})


def test_the_samples_stay_together_where_their_split_changes_the_result():
    job = replace(EIGHT_GPUS, most_stages=8, pinned={"sharding.stage"})
    assert {MICRO, "pipeline.stages"} <= set(last(job))
    assert not {MICRO, "pipeline.stages"} & set(last(replace(job, split_matters=True)))


@pytest.mark.parametrize("keys", [{}, {MICRO: 15}, {MICRO: 6, "accumulation.steps": 3}])
def test_an_automatic_batch_size_never_moves(keys):
    config = configure({"batch.size": "auto"} | keys)
    settings = list(ladder(config, replace(EIGHT_GPUS, most_stages=8, pinned={"sharding.stage"})))
    changed = [config.override(setting) for setting in settings]
    assert {each.batch_size(8 // each.pipeline.stages) for each in changed} == {config.batch_size(8)}
    assert settings[-1][MICRO] == 1


def test_the_key_that_limits_the_micro_batch_is_the_one_that_changes():
    job = replace(ONE_GPU, device="cpu", fewest_tokens=700)
    assert last(job, {"accumulation.steps": 4}) == {"accumulation.steps": 64, RECOMPUTE: True}
    assert last(job, {"accumulation.micro_tokens": 4096}) == {"accumulation.micro_tokens": 700, RECOMPUTE: True}


def test_no_step_is_one_that_the_config_would_refuse():
    assert "sharding.stage" not in last(EIGHT_GPUS, {"clip.after_reduce": False, "clip.max_norm": 1.0})
    assert not {"sharding.stage", RECOMPUTE} & set(last(EIGHT_GPUS, {"cuda_graphs": True}))


def test_a_long_sample_is_split_once_it_runs_alone_and_only_by_sizes_that_divide_the_heads():
    job = replace(EIGHT_GPUS, sample_tokens=2**17, largest_sizes={"context": 12, "tensor": 1, "expert": 1})
    split = [rung for rung in rungs(job) if "parallel.context" in rung]
    assert {rung["parallel.context"] for rung in split} == {2, 4}
    assert all(rung[MICRO] == 1 for rung in split)
    assert "parallel.context" not in last(replace(job, sample_tokens=512))
    assert "parallel.context" not in last(replace(job, split_matters=True))
    assert "parallel.context" not in last(replace(job, pinned={"parallel.context"}))


def test_matrices_are_split_within_a_node_and_experts_among_all_the_ranks():
    job = Circumstances(32, 4, "cuda", largest_sizes={"context": 8, "tensor": 8, "expert": 1}, sample_tokens=512)
    assert last(job)["parallel.tensor"] == 4
    assert last(replace(job, largest_sizes={"expert": 48}))["parallel.expert"] == 16
