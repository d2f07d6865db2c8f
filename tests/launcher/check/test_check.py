import ast
import re
from pathlib import Path

import pytest

from gacc.launcher import check
from tests.launcher.check import planted

MODULE = "tests.launcher.check.planted"
LAMB = {"optimizer": "lamb", "schedule": "linear", "schedule.warmup_steps": 10**7, "train.steps": 10**8}
DROPOUT, BATCH_LOSS = "tests.launcher.model.test_dropout", "tests.launcher.strategies.test_batch_loss"
PAIRS = {"task._target_": f"{BATCH_LOSS}.Pairs"}
MUON = {"optimizer": "muon"}
RULES = {"optimizer.no_decay": ["up"], "optimizer.lr_multipliers": {"embed": 0.1, "blocks.0": 0}}

SOUND = {
    **{f"stage {stage}": LAMB | {"sharding.stage": stage} for stage in range(4)},
    "kept weights": {"sharding.stage": 3, "sharding.keep_gathered": "update"},
    "adamw with rules": RULES,
    "sgd": RULES | {"optimizer": "sgd", "optimizer.momentum": 0.9, "optimizer.weight_decay": 0.1},
    **{f"muon, stage {stage}": MUON | RULES | {"sharding.stage": stage} for stage in (0, 3)},
    "muon in bf16": MUON | {"precision": "bf16", "optimizer.adamw": ["down"], "optimizer.ns_steps": 3},
    "muon that iterates in bf16": MUON | {"precision": "bf16", "optimizer.ns_dtype": "bf16"},
    "muon in a pipeline": MUON | {"pipeline.stages": 2},
    "no ratio without decay": LAMB | RULES | {"optimizer.always_adapt": False},
    "bf16": LAMB | {"precision": "bf16", "optimizer.master_param_norm": False},
    "fp16 with overflows": {"precision": "fp16", "scaler": "dynamic", "scaler.scale": 2**22},
    "low sums": {"accumulation.dtype": "bf16", "bucket.reduce_dtype": "fp16"},
    "local clipping": {"clip.after_reduce": False, "clip.max_norm": 0.5},
    "pipeline": LAMB | {"pipeline.stages": 2},
    "empty micro-batches": {"batch.size": 1, "task.unlabelled": [1]},
    "a poisoned sample": {"task._target_": "tests.toys.Poisoned", "task.bad": [10]},
    "branches": {"task._target_": "tests.toys.Branches"},
    "own optimizer": {"optimizer._target_": f"{MODULE}.SoundLamb"},
    "dropout": {"task._target_": f"{MODULE}.Dropping"},
    "dropout, at stage 3": {"task.dropout": 0.3, "sharding.stage": 3, "activation_checkpointing": True},
    "dropout that is not keyed": {"task._target_": f"{DROPOUT}.Unmatched", "task.how": "flat", "task.dropout": 0.3},
    "dropout on reordered rows": {"task._target_": f"{MODULE}.Sorted"},
    "batch_loss": PAIRS,
    "batch_loss in a pipeline": PAIRS | {"pipeline.stages": 2},
    "batch_loss in bf16": PAIRS | {"precision": "bf16", "sharding.stage": 3},
    "batch_loss with local clipping": PAIRS | {"clip.after_reduce": False, "clip.max_norm": 0.5},
    "a teacher that is not frozen": {"task._target_": "tests.launcher.model.test_teachers.Distils"},
    "a mask": {"task._target_": f"{MODULE}.Masked"},
}
ENGINE = {
    "averaged means": ({"fault": planted.averaged_means}, r"gradient of \S+ differs.*average of the micro-batches'"),
    "shard ratios": (LAMB | {"fault": planted.shard_ratios}, r"change of the weight \S+ differs.*cut into shards"),
    "too few iterations": (MUON | {"fault": planted.one_iteration_less}, r"change of the weight blocks\S+ differs"),
    "tied twice": ({"fault": planted.tied_twice}, r"counted embed\S+ 2 times"),
    "dropped bucket": ({"fault": planted.dropped_bucket}, r"gradient of \S+ differs.*bucket that holds"),
}
FAULTY = {
    **ENGINE,
    **{f"{name}, bf16": (keys | {"precision": "bf16"}, words) for name, (keys, words) in ENGINE.items()},
    "no gathers": ({"fault": planted.no_gathers}, r"on rank \d is not the weight"),
    "random data": (
        {"task._target_": "tests.launcher.training.guards.test_guards.RandomData"},
        "a generator of its own",
    ),
    "no clipping": ({"fault": planted.no_clipping, "clip.max_norm": 0.1}, "clipping multiplied the gradient by 1,"),
    "wrong decay": ({"fault": planted.decay_everywhere}, "change of the weight gain"),
    "own shard ratios": ({"optimizer._target_": f"{MODULE}.ShardLamb"}, "cut into shards"),
    "masks by row": ({"fault": planted.masks_by_row, "task.dropout": 0.3}, "the loss is"),
    "wrong row gradients": (PAIRS | {"fault": planted.halved_row_gradients}, r"gradient of \S+ differs"),
    "mean batch_loss": ({"task._target_": f"{BATCH_LOSS}.Faulty", "task.fault": "a mean"}, "`batch_loss` is a mean"),
    "nothing applied": ({"task.unlabelled": list(range(23))}, "only 0 of 3 updates"),
    **{
        name: ({"task._target_": f"{MODULE}.{name}"}, words)
        for name, words in {
            "Mean": "`loss` is a mean",
            "CountsBatches": "`count` is wrong: it does not add up",
            "CountsPadding": r"`count` is wrong: it is 25 .* \d+ terms of cross_entropy",
            "MaskedCountsSamples": "`count` is wrong: it is 5 for 5 samples",
            "Noisy": "`loss` is still random",
            "NoisyCollate": "`collate` is random",
            "Centred": "Samples affect each other, or",
            "InBatchNegatives": "Samples affect each other, or.*replace `loss` with `encode` and `batch_loss`",
            "CentredRows": "Samples affect each other in `encode`",
            "CentredLater": "plain PyTorch itself gives the loss",
            "Renorming": "`loss` changes the weight embed.weight",
            "Detached": "No parameter of the model got a gradient",
            "Normed": "blocks.0.norm is a BatchNorm that sees only a part",
        }.items()
    },
}


@pytest.mark.slow
def test_sound_configs_pass():
    sound = planted.check_each(2, SOUND)
    assert {name: verdict.faults for name, verdict in sound.items() if verdict.faults} == {}
    for verdict in sound.values():
        compared = [row.quantity for row in verdict.differences if row.quantity != "skipped"]
        assert compared == ["loss", "gradients", "norm", "weights"] * 3
        assert all(row.agrees for row in verdict.differences)
    for name in ("fp16 with overflows", "empty micro-batches", "a poisoned sample"):
        assert any(row.quantity == "skipped" for row in sound[name].differences), name
    assert "formula" in sound["own optimizer"].lines["not compared"]
    assert sound["dropout"].lines["dropout"] == "on, keyed by the sample"
    assert sound["dropout that is not keyed"].lines["dropout"].startswith("off, since that in blocks.0.drop cannot")
    assert "masks depend on the others in its batch" in sound["dropout on reordered rows"].lines["dropout"]
    assert "dropout" not in sound["a mask"].lines
    assert "matches the terms of cross_entropy" in sound["a mask"].lines["loss"]


@pytest.mark.slow
def test_each_fault_is_found_and_named():
    verdicts = planted.check_each(2, {name: keys for name, (keys, _) in FAULTY.items()})
    said = {name: " ".join(verdict.faults) for name, verdict in verdicts.items()}
    assert {name: said[name] for name, (_, words) in FAULTY.items() if not re.search(words, said[name])} == {}


@pytest.mark.slow
def test_the_settings_that_save_memory():
    offloads = {"offload.optimizer": True, "offload.activations": True}
    qlora = {"lora.rank": 2, "lora.quantize": "nf4"}
    switching = {"task._target_": f"{MODULE}.Switching"}
    sound = {
        "selective": {"activation_checkpointing": "selective", "task.dropout": 0.3},
        "offloads": offloads | {"sharding.stage": 3, "precision": "bf16"},
        "offloads in a pipeline": offloads | LAMB | {"pipeline.stages": 2},
        "own optimizer": {"optimizer._target_": f"{MODULE}.SoundLamb", "offload.optimizer": True},
        "qlora": qlora,
        "qlora at stage 3": qlora | offloads | {"sharding.stage": 3, "precision": "bf16"},
        "a changed block that runs once": switching,
    }
    faulty = {
        "a changed block, selective": (switching | {"activation_checkpointing": "selective"}, "each block again"),
        "a changed block, offloaded": (switching | {"offload.activations": True}, "each block again"),
        "wrong decay on the host": (offloads | {"fault": planted.decay_everywhere}, "on the host"),
        "a base in floats": (qlora | {"fault": planted.unquantised_reference}, "the loss is"),
    }
    verdicts = planted.check_each(2, sound | {name: keys for name, (keys, _) in faulty.items()})
    said = {name: " ".join(verdict.faults) for name, verdict in verdicts.items()}
    assert {name: said[name] for name in sound if said[name]} == {}
    assert {name: said[name] for name, (_, words) in faulty.items() if words not in said[name]} == {}
    assert {"QLoRA", "offloaded", "activations"} <= set(verdicts["qlora at stage 3"].lines)


def test_one_rank_accumulates_uneven_micro_batches():
    verdict = planted.check_each(1, {"": {}})[""]
    assert (verdict.faults, verdict.lines["batch"]) == ([], "5 samples = 1 ranks x 3 micro-batches x at most 2")


@pytest.mark.parametrize("name", ["reference", "formulas", "fields"])
def test_the_plain_side_imports_no_engine_code(name):
    tree = ast.parse(Path(check.__file__).with_name(f"{name}.py").read_text())
    ours = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and "gacc" in node.module]
    contract = ["errors", "task", "task.abilities", "task.comparing", "config", "data.fetching", "model.rows"]
    shared = ["model.dropout", "model.routing"]  # Both sides need the same masks, and a place for what routers record.
    allowed = {f"gacc.launcher.{each}" for each in (*contract, *shared, "check.fields")}
    allowed |= {"gacc.ops.layout", "gacc.ops.torch_private"}
    for node in ours:
        assert node.module in allowed or {f"{node.module}.{each.name}" for each in node.names} <= allowed


def _text_task(name, folder):
    from tests.recipes.samples import write_text

    model = {"layers": 2, "hidden": 32, "heads": 2}
    data = {"path": write_text(folder / "text.txt"), "seq_len": 16}
    return {"task._target_": f"gacc.recipes.{name}", "task.model": model, "task.data": data, "bucket.size_mb": 0.02}


@pytest.mark.slow
@pytest.mark.parametrize("task", ["bert.BertTask", "gpt.GptTask"])
def test_the_shipped_models_in_every_precision(task, tmp_path):
    base = _text_task(task, tmp_path)
    layouts = [*({"sharding.stage": stage} for stage in range(4)), {"pipeline.stages": 2}]
    cases = {f"{p} {layout}": base | layout | {"precision": p} for p in ("fp32", "bf16", "fp16") for layout in layouts}
    faulty = {
        f"{p} {name}": (base | keys | {"precision": p}, words)
        for p in ("fp32", "bf16")
        for name, (keys, words) in ENGINE.items()
    }
    verdicts = planted.check_each(2, cases | {name: keys for name, (keys, _) in faulty.items()})
    said = {name: " ".join(verdict.faults) for name, verdict in verdicts.items()}
    assert {name: said[name] for name in cases if said[name]} == {}
    assert {name: said[name] for name, (_, words) in faulty.items() if not re.search(words, said[name])} == {}


@pytest.mark.slow
def test_transformers_models_whose_key_bias_has_no_gradient(tmp_path):
    pytest.importorskip("transformers")
    from tests.recipes.samples import write_model

    cases = {}
    for kind in ("bert", "gpt2", "llama"):
        write_model(tmp_path / kind, kind, std=0)
        base = _text_task("hf.HfTask", tmp_path) | {"task.model": {"pretrained": str(tmp_path / kind)}}
        cases |= {
            f"{kind} {p} {s}": base | {"precision": p, "sharding.stage": s}
            for p in ("fp32", "bf16", "fp16")
            for s in (1, 3)
        }
    assert {name: verdict.faults for name, verdict in planted.check_each(2, cases).items() if verdict.faults} == {}
