"""QLoRA of chat models, against `peft` on the weights that `bitsandbytes` gives."""

import functools
import re
import shutil

import pytest
import torch

from gacc.launcher.model import blocks, quantised_choice
from tests.cli import gacc_here
from tests.launcher.checkpoint.runs import go, go_each, names
from tests.launcher.model.test_quantised import by_bitsandbytes
from tests.recipes.hub.quantised.folders import without_repacking
from tests.recipes.samples import load_export, write_model, write_text
from tests.recipes.sft.jobs import LORA, keys_of, reference, write
from tests.recipes.sft.test_training import PIPELINE, RECOMPUTED, assert_as_expected, die_after_two_checkpoints

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

QLORA = LORA | {"lora.quantize": "nf4"}
IDS = torch.arange(6, 18).view(2, 6)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A model's folder, a copy with the dequantised weights, and `peft`'s run on that."""

    def prepare(kind):
        folder = write(tmp_path_factory.mktemp(kind), kind)
        rounded = shutil.copytree(folder, tmp_path_factory.mktemp(kind) / "rounded")
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        for name, parameter in model.named_parameters():
            if re.search(r"c_\w+\.weight", name):  # `transformers` transposes a Conv1D for `bitsandbytes`.
                parameter.data = by_bitsandbytes(parameter.data.t()).t().contiguous()
            elif re.search(r"_proj$|_proj\.weight", name):
                parameter.data = by_bitsandbytes(parameter.data.flatten(0, -2)).view_as(parameter)
        model.save_pretrained(rounded)
        options = {}
        if "moe" in kind:
            options["target_modules"] = ["q_proj", "k_proj", "v_proj", "o_proj"]
            options["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
        return folder, rounded, reference(rounded, LORA, **options)

    return functools.cache(prepare)


def assert_exports_as_expected(run, rounded, wanted):
    for name, *flags in ("merged",), ("adapter", "--adapter"):
        assert (done := gacc_here("export", run, run / name, *flags)).status == 0, done.err
    merged, _ = load_export(run / "merged", "AutoModelForCausalLM")
    base = transformers.AutoModelForCausalLM.from_pretrained(rounded)
    for model in merged, peft.PeftModel.from_pretrained(base, run / "adapter"):
        logits = model(input_ids=IDS).logits
        torch.testing.assert_close(logits, wanted.model(input_ids=IDS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (1, [("qwen3", {}), ("qwen3_moe", {}), ("qwen3", {"ops.backend": "triton"})]),
        (2, [("qwen3", PIPELINE), ("gpt2", {"sharding.stage": 3}), ("qwen3_moe", {"sharding.stage": 3} | RECOMPUTED)]),
        (3, [("qwen3", {"sharding.stage": stage}) for stage in range(4)]),
    ],
)
def test_losses_and_both_exports(ranks, cases, prepared, tmp_path):
    runs = [(tmp_path / str(i), keys_of(prepared(kind)[0]) | QLORA | keys) for i, (kind, keys) in enumerate(cases)]
    for case, (run, _), outcome in zip(cases, runs, go_each(ranks, runs), strict=True):
        assert not isinstance(outcome, Exception), (case, outcome)
        _, rounded, wanted = prepared(case[0])
        assert_as_expected(run, wanted, case)
        assert_exports_as_expected(run, rounded, wanted)


def test_a_killed_run_resumes_on_another_layout(prepared, tmp_path):
    folder, rounded, wanted = prepared("qwen3")
    keys = keys_of(folder) | QLORA | {"checkpoint.every": 1}
    with pytest.raises(RuntimeError, match="-9"):
        go(3, tmp_path, keys | {"sharding.stage": 3}, die_after_two_checkpoints)
    assert names(tmp_path) == ["step-1", "step-2"]
    go(2, tmp_path, keys | PIPELINE | RECOMPUTED)
    assert_as_expected(tmp_path, wanted)
    assert_exports_as_expected(tmp_path, rounded, wanted)
    assert (done := gacc_here("eval", f"run.dir={tmp_path}", "pipeline.stages=1")).status == 0, done.err
    assert f"{wanted.score:.3f}"[:-1] in done.out


@pytest.mark.parametrize("kind", ["qwen3", "gpt2"])
def test_an_adapter_over_the_4_bit_model_of_transformers_is_the_trained_one(kind, prepared, tmp_path):
    folder, _, wanted = prepared(kind)
    go(1, tmp_path, keys_of(folder) | QLORA)
    assert gacc_here("export", tmp_path, tmp_path / "adapter", "--adapter").status == 0
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", quantization_config=nf4)
    logits = without_repacking(model)(input_ids=IDS).logits
    torch.testing.assert_close(logits, wanted.model(input_ids=IDS).logits, rtol=0, atol=1e-4)


def test_an_adapter_of_bert_fits_the_4_bit_model_that_the_export_advises(tmp_path, caplog):
    write_model(folder := tmp_path / "model", "bert")
    keys = ["+recipe=bert", f"model.pretrained={folder}", f"data.path={write_text(tmp_path / 'text.txt')}"]
    keys += ["data.seq_len=16", "lora.rank=2", "lora.quantize=nf4", "train.steps=2", "batch.size=4", "device=cpu"]
    assert gacc_here("train", *keys, "ops.backend=torch", f"run.dir={tmp_path}/run").status == 0
    assert gacc_here("export", tmp_path / "run", tmp_path / "merged").status == 0
    done = gacc_here("export", tmp_path / "run", tmp_path / "adapter", "--adapter")
    assert "llm_int8_skip_modules" in done.err + caplog.text
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=["cls"])
    base = without_repacking(transformers.AutoModelForMaskedLM.from_pretrained(folder, quantization_config=nf4))
    merged, _ = load_export(tmp_path / "merged", "AutoModelForMaskedLM")
    logits = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(input_ids=IDS).logits
    torch.testing.assert_close(logits, merged(IDS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "stay"),
    [
        ("mixtral", {"mlp.gate.weight"}),
        ("qwen2_moe", {"mlp.gate.weight", "mlp.shared_expert_gate.weight"}),
        ("qwen3_next", {"mlp.gate.weight", "mlp.shared_expert_gate.weight", "linear_attn.conv1d.weight"}),
        ("deepseek_v3", {"mlp.gate.weight"}),
        ("gpt_oss", {"mlp.router.weight", "mlp.experts.gate_up_proj_bias", "mlp.experts.down_proj_bias"}),
        ("jamba", {"feed_forward.router.weight", "mamba.A_log", "mamba.conv1d.weight"}),
        ("hunyuan_v1_moe", {"mlp.gate.wg.weight"}),
    ],
)
def test_routers_and_tables_stay_and_every_other_matrix_in_the_blocks_goes(kind, stay):
    sizes = {"num_hidden_layers": 4} | ({"num_experts": 8, "head_dim": 128} if "hunyuan" in kind else {})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    chosen = quantised_choice.choose(model.requires_grad_(False), blocks.listed(model))
    others = {name for name, parameter in model.named_parameters() if parameter.dim() > 1 and name not in chosen}
    outside = {"model.embed_tokens.weight", "lm_head.weight"}
    assert {re.sub(r"model\.layers\.\d+\.", "", name) for name in others} == stay | outside
