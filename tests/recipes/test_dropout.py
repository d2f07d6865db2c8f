"""With dropout on, every shipped recipe gives one curve on any layout."""

import pytest

from tests.ranks import train_each
from tests.recipes.samples import reviews, write_model, write_rows, write_tokenizer
from tests.recipes.sft import jobs
from tests.reference import assert_same_run

pytest.importorskip("transformers")

RUN = {"optimizer": "sgd", "optimizer.lr": 0.05, "train.steps": 3, "batch.size": 5, "bucket.size_mb": 0.02}
RUN |= {"data.shuffle": True, "deterministic": True}
SIZES = {"layers": 2, "hidden": 16, "heads": 2}
LORA = {"lora.rank": 2, "lora.dropout": 0.3}

ALONE = [{"accumulation.micro_batch": 1}, {"accumulation.steps": 2, "activation_checkpointing": True}]
ON_TWO = [{"sharding.stage": 3, "accumulation.steps": 2}]
PIPELINE = {"pipeline.stages": 2, "accumulation.steps": 3}


def recipes(folder):
    """Each recipe's keys, and the layouts that it has beyond those of all, on one rank and on two."""
    write_tokenizer(folder / "words", "[CLS]", "[SEP]")
    data = {"path": write_rows(folder / "rows.jsonl", reviews(60, 0)), "seq_len": 16}

    def keys(target, kind=None, **more):
        if kind and not (folder / kind).exists():
            write_model(folder / kind, kind)
        model = {"pretrained": str(folder / kind)} if kind else SIZES
        words = {} if kind else {"tokenizer": str(folder / "words")}
        own = {"task.model": model | {"dropout": 0.2}, "task.data": data | words | more}
        return RUN | {"task._target_": f"gacc.recipes.{target}"} | own

    def chats(kind, more, layouts):
        own = jobs.keys_of(jobs.write(folder / f"chat-{kind}", kind))
        own = own | RUN | more | {"eval.prompts": [], "task.model": own["task.model"] | {"dropout": 0.2}}
        padded = {"task.data": own["task.data"] | {"packing": False}}
        return own, [padded, padded | ALONE[0]], layouts

    kernels = [{"ops.backend": "triton"}, {"ops.fused": False}]
    return {
        "bert": (keys("bert.BertTask"), kernels, [PIPELINE, {"sharding.stage": 0}, {"sharding.stage": 2}]),
        "gpt": (keys("gpt.GptTask"), kernels[1:], [PIPELINE]),
        "gpt on documents": (keys("gpt.GptTask", mask_documents=True), [], [PIPELINE]),
        "llama": (keys("llama.causal_lm"), [], [PIPELINE]),
        "classify": (keys("classify.classifier"), [keys("classify.classifier", packing=False)], [PIPELINE]),
        "hf gpt2": (keys("hf.HfTask", "gpt2"), [], []),
        "hf bert": (keys("hf.HfTask", "bert"), [], []),
        "hf classify": (keys("classify.classifier", "distilbert") | LORA, [], []),
        "sft with windows": chats("qwen3", LORA | {"lora.targets": ["*_proj", "lm_head"]}, [PIPELINE]),
        "sft on gpt2": chats("gpt2", LORA, []),
        "sft on gemma": chats("gemma3_text", LORA | {"lora.targets": ["v_proj", "lm_head"]}, []),
    }


@pytest.mark.slow
def test_every_recipe_gives_one_curve_with_dropout(tmp_path):
    cases = recipes(tmp_path)
    alone = [(name, keys | each) for name, (keys, more, _) in cases.items() for each in ({}, *ALONE, *more)]
    on_two = [(name, keys | each) for name, (keys, _, more) in cases.items() for each in (*ON_TWO, *more)]
    off = [keys | {"task.model": keys["task.model"] | {"dropout": 0.0}} for keys, *_ in cases.values()]
    results = train_each(1, off + [keys for _, keys in alone]) + train_each(2, [keys for _, keys in on_two])
    first = {}
    for (name, keys), result in zip(alone + on_two, results[len(off) :], strict=True):
        print(name, keys)
        assert_same_run(result, first.setdefault(name, result), 1e-5)
        assert not [warning for warning in result.warnings if "dropout" in warning]
    for name, without in zip(cases, results, strict=False):
        assert first[name].column("grad_norm") != pytest.approx(without.column("grad_norm"), rel=1e-3), name
