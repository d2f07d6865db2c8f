"""A real chat model learns the habit of the example's conversations."""

import json
import runpy
from pathlib import Path

import pytest

from tests.cli import gacc_forked, gacc_here

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"


@pytest.mark.slow
def test_the_samples_and_both_exports_show_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(Path(__file__).parents[3] / "examples/chats/write_chats.py")
    keys = ["+recipe=sft", f"model.pretrained={MODEL}", "data.path=chats.jsonl", "lora.rank=8", "device=cpu"]
    keys += ["batch.size=2", "train.steps=14", "optimizer.lr=2e-3", "schedule.warmup_steps=2", "run.dir=run"]
    done = gacc_forked("train", *keys, f'eval.prompts=["{PROMPT}"]', "eval.max_new_tokens=24", cwd=tmp_path)
    assert done.status == 0, done.err
    text = json.loads(Path("run/samples.jsonl").read_text())["text"]
    assert text.startswith("Ahoy!") and "Paris" in text and text.endswith("sailor!") and text in done.out
    (checkpoint,) = Path("run/checkpoints").iterdir()
    assert sum(path.stat().st_size for path in checkpoint.iterdir()) < 4 * 134_515_008 / 10
    for auto, *flags in (transformers.AutoModelForCausalLM,), (peft.AutoPeftModelForCausalLM, "--adapter"):
        assert gacc_here("export", "run", auto.__name__, *flags).status == 0
        model, tokenizer = (
            auto.from_pretrained(auto.__name__, dtype="float32"),
            transformers.AutoTokenizer.from_pretrained(auto.__name__),
        )
        asked = tokenizer.apply_chat_template(
            [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_tensors="pt"
        )
        assert tokenizer.decode(model.generate(**asked, max_new_tokens=24)[0]).endswith(f"assistant\n{text}<|im_end|>")
