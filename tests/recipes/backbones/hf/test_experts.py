"""Stacked experts on grouped products, and their adapters, against `transformers`' own loop and `peft`."""

import copy
import json

import pytest
import torch
from torch import nn

from gacc.launcher.config.schema import Lora
from gacc.launcher.errors import InputError
from gacc.launcher.model import expert_adapters, lora, parameters
from gacc.launcher.model.experts import route_in_fp32, routers
from gacc.ops import fused
from gacc.recipes.backbones.hf import experts
from tests.cli import gacc_here
from tests.launcher.checkpoint.runs import go_each, saved
from tests.recipes import tiny
from tests.recipes.samples import WORDS, randomised, write_text, write_tokenizer

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = torch.arange(24).view(2, 12) * 7 % len(WORDS)
SETTINGS = {
    "deepseek_v3": {"first_k_dense_replace": 1},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 12},
}


def model_of(kind, implementation="eager"):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {kind}")
    config = tiny.config_of(kind, "causal")
    config.update(SETTINGS.get(kind, {}))
    config._experts_implementation = implementation
    if implementation == experts.NAME:
        experts.enable(config)
    return randomised(transformers.AutoModelForCausalLM.from_config(config), std=0.2)


def loss_and_gradients(model):
    loss = model(IDS, labels=IDS, use_cache=False).loss
    return loss, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


# SwiGLU; transposed with biases and a gate of its own; GELU; no gate; and a norm after each expert.
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "gemma4_text", "nemotron_h", "muse_spark_text"])
def test_losses_and_gradients_are_those_of_the_loop_over_experts(kind, monkeypatch):
    theirs = model_of(kind)
    ours = model_of(kind, experts.NAME)
    ours.load_state_dict(theirs.state_dict())
    wanted = loss_and_gradients(theirs)
    calls = []
    grouped_linear = fused.grouped_linear
    monkeypatch.setattr(fused, "grouped_linear", lambda *args, **more: calls.append(1) or grouped_linear(*args, **more))
    for mode in "plain", "reference":
        with fused.using(mode):
            torch.testing.assert_close(loss_and_gradients(ours), wanted, rtol=1e-4, atol=1e-5)
    assert len(calls) == 4 * len(experts.modules(ours)) > 0


def test_backward_keeps_no_row_as_wide_as_the_model_for_an_assignment():
    module = experts.modules(model_of("gpt_oss", experts.NAME))[0]
    x = torch.randn(7, module.hidden_size, requires_grad=True)
    weights, choices = torch.rand(7, 4, requires_grad=True).topk(2)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        module(x, choices, weights)
    widths = sorted(each.size(1) for each in kept if each.dim() == 2 and len(each) == 14)
    assert widths == [module.intermediate_size, 2 * module.intermediate_size]


@pytest.mark.parametrize("kind", ["qwen3_moe", "gemma4_text"])
def test_routers_keep_fp32_in_a_bf16_run(kind):
    model = model_of(kind, experts.NAME)
    route_in_fp32(model)
    dtypes = parameters.working_dtypes(model, dict(model.named_parameters()), torch.bfloat16)
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(dtypes[name])
    router = routers(copy.deepcopy(model))[0]
    x = torch.randn(9, 32).bfloat16()
    wanted = router(x.float())
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(router(x), wanted, rtol=0, atol=0)
        assert model(IDS, use_cache=False).logits.isfinite().all()


def adapted_stacks(targets, also_train=(), with_experts=True):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny.config_of("qwen3_moe", "causal"))
    lora.adapt(object(), model, Lora(rank=2, targets=targets, also_train=list(also_train)), 0, None, with_experts)
    return {name.rpartition(".")[2] for name in expert_adapters.adapted(model)}


def test_targets_name_the_stacks_as_they_name_a_dense_feed_forward():
    both = {"gate_up_proj", "down_proj"}
    assert adapted_stacks(None) == adapted_stacks(["mlp"]) == both
    assert adapted_stacks(["gate_proj", "up_proj", "down_proj"]) == both
    assert adapted_stacks(["gate_up_proj"]) == adapted_stacks(None, ["down_proj"]) == {"gate_up_proj"}
    assert adapted_stacks(["q_proj"]) == adapted_stacks(None, with_experts=False) == set()
    for half in "gate_proj", "up_proj":
        with pytest.raises(InputError, match=f"experts.{half}, which is only one half.*Name both"):
            adapted_stacks([half, "down_proj"])


def test_dropout_acts_on_the_adapters_of_experts_outside_a_run():
    model = nn.ModuleList(experts.modules(model_of("mixtral"))[:1])
    lora.adapt(object(), model, Lora(rank=2, dropout=0.5), 0)
    module = randomised(model)[0]
    weights, choices = torch.rand(7, 4).topk(2)
    arguments = torch.randn(7, 32), choices, weights
    assert not torch.equal(module.train()(*arguments), module(*arguments))
    assert torch.equal(module.eval()(*arguments), module(*arguments))


def keys_of(folder, kind):
    model_of(kind).save_pretrained(folder)
    write_tokenizer(folder, first="[CLS]", last=None)
    data = {"path": str(write_text(folder / "text.txt")), "seq_len": 16}
    task = {"task._target_": "gacc.recipes.hf.HfTask", "task.model": {"pretrained": str(folder)}, "task.data": data}
    return task | {"train.steps": 2, "batch.size": 6, "optimizer.lr": 0.05, "lora.rank": 2, "lora.alpha": 6}


@pytest.mark.slow
def test_both_exports_are_the_trained_model(tmp_path):
    peft = pytest.importorskip("peft")
    cases = [
        ("qwen3_moe", {"lora.dropout": 0.1}),
        ("mixtral", {"lora.targets": ["gate_proj", "up_proj"]}),
        ("mixtral", {}),
        ("deepseek_v3", {}),
        ("gpt_oss", {"lora.also_train": ["down_proj_bias"]}),
        ("gemma4_text", {}),
        ("qwen3_5_moe_text", {}),
    ]
    folders = [tmp_path / str(index) for index in range(len(cases))]
    runs = [(folder / "run", keys_of(folder / "base", kind) | keys) for folder, (kind, keys) in zip(folders, cases)]  # noqa: B905
    load = transformers.AutoModelForCausalLM.from_pretrained
    for folder, case, outcome in zip(folders, cases, go_each(1, runs), strict=True):
        assert not isinstance(outcome, Exception), (case, outcome)
        for name, *flags in ("merged",), ("adapter", "--adapter"):
            assert (done := gacc_here("export", folder / "run", folder / name, *flags)).status == 0, done.err
        assert json.loads((folder / "adapter/adapter_config.json").read_text())["target_parameters"]

        trained = load(folder / "base")
        lora.adapt(object(), trained, Lora(rank=2, alpha=6, targets=case[1].get("lora.targets")), 0)
        manifest_names = {
            name for name in trained.state_dict() if lora.is_adapter(name) or name.endswith("down_proj_bias")
        }
        weights = saved(folder / "run")
        trained.load_state_dict({name: weights[f"weights/{name}"] for name in manifest_names}, strict=False)
        wanted = trained.eval()(IDS, use_cache=False).logits
        assert (wanted - load(folder / "base")(IDS, use_cache=False).logits).abs().max() > 0.01
        for model in load(folder / "merged"), peft.PeftModel.from_pretrained(load(folder / "base"), folder / "adapter"):
            logits = model(input_ids=IDS, use_cache=False).logits
            torch.testing.assert_close(logits, wanted, rtol=0, atol=1e-4, msg=lambda text, case=case: f"{case}: {text}")


@pytest.mark.slow
def test_no_speed_setting_changes_a_run(tmp_path):
    keys = keys_of(tmp_path / "base", "qwen3_moe") | {"optimizer": "sgd", "lora.dropout": 0.3}
    keys |= {"lora.also_train": ["layers.0.mlp.experts"]}
    settings = [
        {"sharding.stage": 3, "activation_checkpointing": "selective", "accumulation.steps": 2},
        {"sharding.stage": 2, "activation_checkpointing": True, "ops.fused": False},
        {"bucket.direct": False, "ops.backend": "triton"},
    ]
    runs = [(tmp_path / str(index), keys | each) for index, each in enumerate(settings)]
    outcomes = go_each(1, [(tmp_path / "alone", keys)]) + go_each(2, runs)
    assert not any(isinstance(outcome, Exception) for outcome in outcomes), outcomes
    for run, _ in runs:
        torch.testing.assert_close(saved(run), saved(tmp_path / "alone"), rtol=0, atol=1e-5)
