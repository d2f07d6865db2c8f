"""Models from `transformers` on a GPU, in fp32 and in bf16, against torch's own ops on one CPU rank."""

import pytest

pytest.importorskip("transformers")

from tests import families
from tests.launcher.training import test_paths_on_gpu as paths
from tests.recipes.sft import jobs

pytestmark = paths.pytestmark

BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
CASES = {
    "a balanced hybrid at stage 3": (2, "qwen3_5_moe", BALANCED, {"sharding.stage": 3}),
    "a balanced hybrid in a pipeline": (2, "qwen3_5_moe", BALANCED, {"pipeline.stages": 2}),
    "sinks": (1, "gpt_oss", {}, {"activation_checkpointing": True}),
    "caps": (1, "gemma2", {}, {}),
    "wide keys, with adapters": (1, "deepseek_v3", {}, jobs.LORA),
}


@pytest.mark.parametrize("name", CASES)
def test_a_family_trains_as_on_a_cpu(tmp_path, name):
    ranks, kind, settings, more = CASES[name]
    keys = jobs.keys_of(families.write(tmp_path / kind, kind, **settings))
    keys |= {"eval.prompts": [], "accumulation.steps": 2} | more
    paths.assert_trains_as_on_a_cpu(tmp_path, ranks, keys)
