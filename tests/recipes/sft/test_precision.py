"""Packing and LoRA in low precision. On a GPU, a packed run takes the variable-length kernel."""

import pytest

from tests.ranks import train_each
from tests.recipes.sft.jobs import LORA, keys_of, write

pytest.importorskip("transformers")


def test_low_precision_follows_fp32_packed_or_not(tmp_path):
    folder, fp16 = write(tmp_path), {"precision": "fp16", "scaler": "static", "scaler.scale": 256}
    cases = [
        (False, {}),
        (True, {"precision": "bf16", "sharding.stage": 3}),
        (False, {"precision": "bf16"}),
        (True, fp16),
    ]
    results = train_each(
        2, [keys_of(folder, packing=packs) | keys | more for more in ({}, LORA) for packs, keys in cases]
    )
    for exact, *rounded in results[:4], results[4:]:
        for result in rounded:
            assert result.column("loss") == pytest.approx(exact.column("loss"), rel=5e-3)
            assert result.column("grad_norm") == pytest.approx(exact.column("grad_norm"), rel=5e-2)
