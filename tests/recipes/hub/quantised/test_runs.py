"""Quantised folders through every backbone, and through training, resuming and exporting."""

import json
import shutil

import pytest
import torch

transformers = pytest.importorskip("transformers")

from gacc.launcher.errors import InputError  # noqa: E402
from gacc.launcher.training.evaluation import score  # noqa: E402
from gacc.recipes.bert import BertTask  # noqa: E402
from gacc.recipes.classify import classifier  # noqa: E402
from gacc.recipes.gpt import GptTask  # noqa: E402
from gacc.recipes.hf import HfTask  # noqa: E402
from gacc.recipes.hub.quantised.dequantised import Dequantised  # noqa: E402
from gacc.recipes.llama import LlamaTask  # noqa: E402
from tests import ranks  # noqa: E402
from tests.cli import gacc_here, metrics  # noqa: E402
from tests.launcher.checkpoint.runs import ALONE, assert_identical, go_each  # noqa: E402
from tests.recipes import hub_models, tiny  # noqa: E402
from tests.recipes.backbones.hf import models  # noqa: E402
from tests.recipes.backbones.llama.folders import keys_of  # noqa: E402
from tests.recipes.hub.quantised.folders import (  # noqa: E402
    CAUSAL,
    dequantised,
    store,
    to_bnb,
    to_fp8,
    to_mxfp4,
    without_repacking,
)
from tests.recipes.hub_models import weights_in  # noqa: E402
from tests.recipes.samples import load_export, reviews, write_model, write_rows, write_text, write_tokenizer  # noqa: E402
from tests.sweep import filled_by_slices, tensors_of, unequal  # noqa: E402

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENS = torch.arange(6, 22)[None]
SGD = {"optimizer": "sgd", "optimizer.lr": 0.1, "train.steps": 2, "batch.size": 3, "bucket.size_mb": 0.02}
LORA = {"lora.rank": 2}
SOURCES = {
    "llama in fp8": ("llama", to_fp8),
    "llama in nf4": ("llama", to_bnb),
    "llama in fp4": (
        "llama",
        lambda folder: to_bnb(
            folder,
            kind="fp4",
            double=False,
            bnb_4bit_quant_storage=torch.bfloat16,
            llm_int8_skip_modules=["lm_head", "o_proj"],
        ),
    ),
    "mixtral in fp8": ("mixtral", lambda folder: to_fp8(folder, scale_fmt="ue8m0")),
    "gpt-oss in mxfp4": ("gpt_oss", to_mxfp4),
}


def write(folder, source):
    kind, quantise = SOURCES[source]
    models.write(folder, kind)
    write_tokenizer(folder / "words")
    write_text(folder / "text.txt")
    return quantise(folder)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Each quantised folder, and its twin with the floats that `transformers` makes of it."""
    found = {}
    for source in SOURCES:
        folder = write(tmp_path_factory.mktemp("quantised"), source)
        twin = shutil.copytree(folder, tmp_path_factory.mktemp("twin"), dirs_exist_ok=True)
        found[source] = folder, store(twin, dequantised(folder).state_dict(), None)
    return found


@pytest.mark.parametrize(
    ("source", "make"), [("llama in fp8", LlamaTask), pytest.param("gpt-oss in mxfp4", HfTask, marks=slow)]
)
def test_slices_give_the_weights_of_transformers(tmp_path, monkeypatch, source, make):
    write(tmp_path, source)
    monkeypatch.setattr(Dequantised, "load", None)  # No tensor is read whole.
    task = models.task_of(tmp_path, make)
    assert not unequal(dict(filled_by_slices(task).state_dict()), dict(dequantised(tmp_path).state_dict()))
    assert task.describe()["pretrained"].endswith(f"dequantised from {source.split()[-1]}")


@slow
@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3"])
def test_experts_that_are_stacked_or_merged_as_they_load(tmp_path, monkeypatch, kind):
    models.write(tmp_path, kind)
    weights = weights_in(to_fp8(tmp_path))
    assert any("experts" in name and x.dtype == torch.float8_e4m3fn for name, x in weights.items())
    theirs = tensors_of(dequantised(tmp_path))
    assert not unequal(tensors_of(models.task_of(tmp_path).model()), theirs)
    monkeypatch.setattr(Dequantised, "load", None)
    assert not unequal(tensors_of(filled_by_slices(models.task_of(tmp_path))), theirs)


@slow
@pytest.mark.parametrize(("make", "kind"), [(GptTask, "gpt2"), (HfTask, "gpt2"), (BertTask, "bert"), (HfTask, "bert")])
def test_gpt_and_bert_from_bitsandbytes(tmp_path, make, kind):
    write_model(folder := tmp_path / "model", kind)
    auto = models.auto_of(kind)
    to_bnb(folder, auto, torch.float32)
    task = models.task_of(folder, make)
    (out := tmp_path / "out").mkdir()
    task.export(filled_by_slices(task).state_dict(), out)
    exported, _ = load_export(out, auto.__name__)
    torch.testing.assert_close(exported(TOKENS).logits, dequantised(folder, auto)(TOKENS).logits)


@slow
def test_a_classifier_starts_from_the_dequantised_weights(tmp_path):
    write(tmp_path, "mixtral in fp8")
    data = {"path": write_rows(tmp_path / "rows.jsonl", reviews(40, 0)), "seq_len": 16}
    model = classifier({"pretrained": str(tmp_path)}, data).model()
    assert not unequal(tensors_of(model.model), tensors_of(dequantised(tmp_path).model))
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="has an adapter or other weights beside its own"):
        classifier({"pretrained": str(tmp_path)}, data).model()


@slow
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_stacked_experts_in_8_bits_are_not_taken_for_floats(tmp_path, dtype):
    models.write(tmp_path, "gpt_oss")
    store(tmp_path, {name: x.to(dtype) if x.dim() == 3 else x for name, x in weights_in(tmp_path).items()}, None)
    with pytest.raises(InputError, match=r"_proj is quantised, as \w+, and its config.json does not say how"):
        models.task_of(tmp_path).model()


@slow
@pytest.mark.parametrize(("size", "layout"), [(1, {}), (3, {"sharding.stage": 3})])
def test_a_run_is_the_run_on_the_librarys_floats(sources, size, layout):
    cases = list(sources.values())
    keys = SGD | layout
    results = ranks.train_each(size, [keys_of(folder) | keys | {"optimizer.lr": 0} for folder, _ in cases])
    for (_, twin), result in zip(cases, results, strict=True):
        assert not any("no place for" in warning for warning in result.warnings)
        torch.testing.assert_close(result.weights, weights_in(twin), rtol=0, atol=0)
    results = ranks.train_each(size, [keys_of(folder) | keys | LORA for pair in cases for folder in pair])
    for ours, theirs in zip(results[::2], results[1::2], strict=True):
        assert ours.column("loss") == theirs.column("loss")
        torch.testing.assert_close(ours.weights, theirs.weights, rtol=0, atol=0)


@slow
def test_qlora_keeps_the_codes_of_gpt2s_transposed_matrices(tmp_path):
    write_model(tmp_path, "gpt2")
    write_tokenizer(tmp_path / "words")
    write_text(tmp_path / "text.txt")
    stored = [x for name, x in sorted(weights_in(to_bnb(tmp_path)).items()) if x.dtype == torch.uint8 and x.dim() == 2]
    keys = keys_of(tmp_path) | SGD | LORA | {"lora.quantize": "nf4", "task._target_": "gacc.recipes.hf.HfTask"}
    held = ranks.train(1, keys | {"train.steps": 1}).working
    codes = [x.view(-1, 1) for name, x in sorted(held.items()) if name.endswith("_codes")]
    assert codes
    torch.testing.assert_close(codes, stored, rtol=0, atol=0)


@slow
def test_llama_4_gets_the_scales_of_stacked_experts_and_refuses_separate_ones(tmp_path):
    tiny.write(tmp_path, "llama4_text", CAUSAL, "causal")
    name = "model.layers.0.feed_forward.experts.down_proj"
    exact = weights_in(tmp_path)[name].clone()
    stored = {key: x.clone() for key, x in weights_in(to_fp8(tmp_path)).items()}
    found = filled_by_slices(models.task_of(tmp_path)).get_parameter(name)
    torch.testing.assert_close(found, exact, rtol=2**-4, atol=1e-4)
    separate = {key.replace("experts.down_proj", "experts.0.down_proj.weight"): x for key, x in stored.items()}
    store(tmp_path, separate, {"quant_method": "fp8", "weight_block_size": [4, 8]})
    with pytest.raises(InputError, match="Llama 4 that stores its experts one by one"):
        models.task_of(tmp_path).model()


@slow
def test_qlora_keeps_every_code_of_an_nf4_file(sources):
    folder, _ = sources["llama in nf4"]
    stored = {name: x for name, x in weights_in(folder).items() if name.endswith("_proj.weight")}
    keys = keys_of(folder) | SGD | LORA | {"lora.quantize": "nf4", "train.steps": 1}
    runs = [keys | {"sharding.stage": 3}, keys | {"task._target_": "gacc.recipes.hf.HfTask"}]
    for result in ranks.train_each(3, runs):
        codes = {name.removesuffix("_codes"): x.view(-1, 1) for name, x in result.working.items() if "_codes" in name}
        torch.testing.assert_close(codes, stored, rtol=0, atol=0)


@slow
@pytest.mark.parametrize("lora", [{}, LORA], ids=["whole", "lora"])
def test_resuming_scoring_and_exporting(sources, tmp_path, lora):
    peft = pytest.importorskip("peft")
    chosen = [sources[name] for name in ("llama in nf4", "mixtral in fp8", "gpt-oss in mxfp4")]
    runs = [(tmp_path / folder.name, keys_of(folder) | SGD | lora) for pair in chosen for folder in pair]
    go_each(2, [(run, keys | {"train.steps": 1, "sharding.stage": 3}) for run, keys in runs])
    go_each(1, runs)
    for (folder, twin), (run, keys) in zip(chosen, runs[::2], strict=True):
        assert_identical(run, tmp_path / twin.name)
        scored = score(ranks.configure(keys | {"run.dir": str(run)}), ALONE)
        assert scored.scores["eval_loss"] == pytest.approx(metrics(run)[-1]["eval_loss"], abs=1e-6)
        for each in run, tmp_path / twin.name:
            assert gacc_here("export", each, each / "out").status == 0
        config = json.loads((run / "out/config.json").read_text())
        assert "quantization_config" not in config and config["dtype"] == "float32"
        exported, _ = load_export(run / "out", "AutoModelForCausalLM")
        assert not unequal(tensors_of(exported), tensors_of(CAUSAL.from_pretrained(tmp_path / twin.name / "out")))
        assert unequal(tensors_of(exported), tensors_of(CAUSAL.from_pretrained(twin)))
        if lora:
            assert gacc_here("export", run, run / "adapter", "--adapter").status == 0
            assert peft.PeftConfig.from_pretrained(run / "adapter").base_model_name_or_path == str(folder)
            adapted = peft.PeftModel.from_pretrained(dequantised(folder), run / "adapter")
            torch.testing.assert_close(adapted(TOKENS).logits, exported(TOKENS).logits, rtol=0, atol=1e-4)


@slow
@pytest.mark.parametrize(("recipe", "kind"), [("llama", "llama"), ("gpt", "gpt2")])
def test_an_adapter_loads_over_a_base_that_stays_in_4_bits(tmp_path, recipe, kind):
    peft = pytest.importorskip("peft")
    write_model(folder := tmp_path / "model", kind)
    to_bnb(folder, dtype=torch.float32)
    keys = [f"+recipe={recipe}", f"model.pretrained={folder}", f"data.path={write_text(tmp_path / 'text.txt')}"]
    keys += ["data.seq_len=16", "lora.rank=2", "train.steps=2", "optimizer.lr=0.05", "schedule=constant"]
    assert gacc_here("plan", *keys).status == 0
    assert gacc_here("train", *keys, "device=cpu", "ops.backend=torch", f"run.dir={tmp_path}/run").status == 0
    for name, *flags in ("merged",), ("adapter", "--adapter"):
        assert gacc_here("export", tmp_path / "run", tmp_path / name, *flags).status == 0
    adapted = without_repacking(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", device_map="cpu"))
    assert adapted.is_loaded_in_4bit
    merged, _ = load_export(tmp_path / "merged", "AutoModelForCausalLM")
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(adapted(TOKENS).logits, merged(TOKENS).logits, rtol=0, atol=1e-4)


@slow
@pytest.mark.parametrize("lora", [[], ["lora.rank=2"]], ids=["whole", "lora"])
def test_an_export_dequantises_the_tensors_that_do_not_train(tmp_path, lora):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    names = set(weights_in(folder := hub_models.write(tmp_path / "model", "qwen3_5_moe")))
    stored = weights_in(to_fp8(folder))
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["quantization_config"] = config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    keys = ["+recipe=hf", f"model.pretrained={folder}", f"data.path={write_text(tmp_path / 'text.txt')}", *lora]
    keys += ["data.seq_len=16", "batch.size=2", "train.steps=1", "device=cpu", "ops.backend=torch"]
    assert gacc_here("train", *keys, f"run.dir={tmp_path}/run").status == 0
    if not lora:
        shutil.rmtree(folder)
    out = tmp_path / "out"
    assert gacc_here("export", tmp_path / "run", out).status == 0

    exported = weights_in(out)
    assert set(exported) == names and "quant" not in (out / "config.json").read_text()
    for name in "mtp.fc.weight", "model.visual.blocks.0.mlp.linear_fc1.weight":
        expected = Fp8Dequantize(None)._dequantize_one(stored[name], stored[f"{name}_scale_inv"], torch.float32)
        assert torch.equal(exported[name], expected)
    _, report = hub_models.own_class(out).from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
