"""A sample of `python -m tests.families`, in which each family, method and layout occurs."""

import pytest

pytest.importorskip("peft")

from tests import families

SAMPLE = [
    ("qwen3_moe", "LoRA", "pipeline"),
    ("mixtral", "whole", "stage 3"),
    ("deepseek_v3", "LoRA", "recomputed"),
    ("gpt_oss", "whole", "pipeline"),
    ("gemma2", "whole", "recomputed"),
    ("gemma3", "LoRA", "stage 0"),
    ("gemma4", "whole", "pipeline"),
    ("qwen3_5", "whole", "stage 3"),
    ("qwen3_5_moe", "LoRA", "stage 3"),
]


@pytest.mark.slow
def test_losses_and_exports_match_transformers_on_one_conversation_at_a_time(tmp_path):
    found = dict(families.compare(tmp_path, SAMPLE))
    assert list(found) == SAMPLE
    for case, gaps in found.items():
        assert all(gap <= families.TOLERANCE for gap in gaps.values()), (case, gaps)
