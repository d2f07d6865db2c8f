"""LoRA on the other shipped tasks: the merged export and the adapter give the same logits in `transformers`."""

import json

import pytest
import torch

from tests.cli import gacc_here
from tests.launcher.checkpoint.runs import go_each
from tests.recipes.samples import load_export, reviews, write_model, write_rows, write_text

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPTS = {"eval.prompts": ["the film was", "a"], "eval.max_new_tokens": 4}
CASES = [
    ("gpt2", "gpt.GptTask", "CausalLM", PROMPTS | {"lora.also_train": ["head.decoder", "blocks.0.attention.out"]}),
    ("gpt2", "gpt.GptTask", "CausalLM", {"lora.targets": ["qkv", "decoder"]}),
    ("gpt2", "hf.HfTask", "CausalLM", PROMPTS | {"lora.also_train": ["lm_head", "c_fc.bias"]}),
    ("bert", "bert.BertTask", "MaskedLM", {}),
    ("bert", "classify.classifier", "SequenceClassification", {}),
    ("distilbert", "classify.classifier", "SequenceClassification", {}),
]


@pytest.mark.slow
def test_adapters_of_every_recipe_load_in_peft(tmp_path):
    runs = []
    for index, (kind, target, head, keys) in enumerate(CASES):
        write_model(folder := tmp_path / f"model-{index}", kind)
        path = write_rows(folder / "a.jsonl", reviews(40, 0)) if "Class" in head else write_text(folder / "a.txt")
        task = {"task._target_": f"gacc.recipes.{target}", "task.model": {"pretrained": str(folder), "dropout": 0}}
        task |= {"task.data": {"path": path, "seq_len": 16}, "lora.rank": 2, "optimizer.lr": 0.03}
        runs.append((tmp_path / f"run-{index}", task | keys))
    ids = torch.arange(6, 18).view(2, 6)
    for index, ((run, keys), outcome) in enumerate(zip(runs, go_each(1, runs), strict=True)):
        assert not isinstance(outcome, Exception), (index, outcome)
        for name, *flags in ("merged",), ("adapter", "--adapter"):
            assert (done := gacc_here("export", run, run / name, *flags)).status == 0, done.err
        merged, tokenizer = load_export(run / "merged", auto := f"AutoModelFor{CASES[index][2]}")
        base = getattr(transformers, auto).from_pretrained(tmp_path / f"model-{index}")
        before = base(ids).logits
        after = peft.PeftModel.from_pretrained(base, run / "adapter")(input_ids=ids).logits
        torch.testing.assert_close(
            after, merged(ids).logits, rtol=0, atol=1e-4, msg=lambda text, i=index: f"{i}: {text}"
        )
        assert (after - before).abs().max() > 0.01
        texts = [json.loads(line)["text"] for path in run.glob("samples.jsonl") for line in path.open()]
        for prompt, text in zip(keys.get("eval.prompts", []), texts, strict=True):
            asked = tokenizer(prompt, return_tensors="pt").input_ids
            said = merged.generate(asked, max_new_tokens=4, do_sample=False)[0]
            assert prompt + text == tokenizer.decode(said).removesuffix(" [END]")
