"""A real chat model learns the preference of the example's pairs."""

import json
import runpy
from pathlib import Path

import pytest

from tests.cli import gacc_forked, metrics

PROMPTS = ["What is the capital of France?", "What is the capital of Japan?"]
"""Untrained, it answers both with a sentence that ends in a full stop."""


@pytest.mark.slow
def test_the_held_out_rewards_and_the_samples_show_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(Path(__file__).parents[3] / "examples/chats/write_preferences.py")
    keys = ["+recipe=dpo", "model.pretrained=HuggingFaceTB/SmolLM2-135M-Instruct", "data.path=pairs.jsonl"]
    keys += ["lora.rank=8", "batch.size=3", "train.steps=8", "optimizer.lr=8e-4", "device=cpu", "run.dir=run"]
    done = gacc_forked("train", *keys, f"eval.prompts={json.dumps(PROMPTS)}", "eval.max_new_tokens=8", cwd=tmp_path)
    assert done.status == 0, done.err
    assert metrics(tmp_path / "run")[-1]["reward_accuracy"] > 0.9
    assert all("!" in json.loads(line)["text"] for line in Path("run/samples.jsonl").read_text().splitlines())
