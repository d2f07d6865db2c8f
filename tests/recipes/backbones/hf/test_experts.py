"""Stacked experts on grouped products, and their adapters, against `transformers`' own loop and `peft`."""

import copy
import json

import pytest
import torch
from torch import nn

from benchmarks.footprint import measure
from gacc.launcher.config.schema import Lora
from gacc.launcher.errors import InputError
from gacc.launcher.model import expert_adapters, lora, parameters
from gacc.launcher.model.experts import route_in_fp32, routers
from gacc.launcher.plan.hardware import assume
from gacc.launcher.plan.predict import predict
from gacc.ops import fused
from gacc.recipes.backbones.hf import experts
from gacc.recipes.hf import HfTask
from tests.cli import gacc_here
from tests.launcher.checkpoint.runs import ALONE, saved
from tests.ranks import configure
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


# SwiGLU; transposed with biases and a gate of its own; GELU; and no gate, with a norm after each expert.
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "gemma4_text", "ergo"])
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
    model_of(kind).save_pretrained(folder / "base")
    write_tokenizer(folder / "base", first="[CLS]", last=None)
    keys = ["+recipe=hf", f"model.pretrained={folder}/base", f"data.path={write_text(folder / 'text.txt')}"]
    return [*keys, "data.seq_len=16", "device=cpu", "ops.backend=torch", "batch.size=4", f"run.dir={folder}/run"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_moe", {"dropout": 0.1}),
        ("mixtral", {}),
        ("deepseek_v3", {"targets": ["gate_proj", "up_proj"]}),
        ("gpt_oss", {"also_train": ["down_proj_bias"]}),
        ("gemma4_text", {}),
        ("qwen3_5_moe_text", {}),
    ],
)
def test_both_exports_are_the_trained_model(kind, settings, tmp_path):
    peft = pytest.importorskip("peft")
    settings = {"rank": 2, "alpha": 6} | settings
    keys = [*keys_of(tmp_path, kind), "train.steps=2", "train.epochs=null", "schedule=constant", "optimizer.lr=0.05"]
    keys += [f"lora.{key}={json.dumps(value)}" for key, value in settings.items()]
    assert (done := gacc_here("train", *keys)).status == 0, done.err
    for name, *flags in ("merged",), ("adapter", "--adapter"):
        assert (done := gacc_here("export", tmp_path / "run", tmp_path / name, *flags)).status == 0, done.err
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["target_parameters"]

    def load(name="base"):
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)

    trained = load()
    lora.adapt(object(), trained, Lora(**settings), 0)
    weights = saved(tmp_path / "run")
    for name, parameter in trained.named_parameters():
        if parameter.requires_grad:
            parameter.data = weights[f"weights/{name}"]
    wanted = trained.eval()(IDS, use_cache=False).logits
    for model in load("merged"), peft.PeftModel.from_pretrained(load(), tmp_path / "adapter"):
        torch.testing.assert_close(model(input_ids=IDS, use_cache=False).logits, wanted, rtol=0, atol=1e-5)
    for adapters in expert_adapters.adapted(trained).values():
        adapters.lora_scale = 0
    assert (trained(IDS, use_cache=False).logits - wanted).abs().max() > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"lora.rank": 2, "lora.quantize": "nf4"}])
def test_the_plan_follows_a_run(more, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 8}
    transformers.MixtralConfig(vocab_size=300, num_experts_per_tok=4, **sizes).save_pretrained(tmp_path)
    keys = {"task._target_": "gacc.recipes.hf.HfTask", "task.model": {"pretrained": str(tmp_path), "init": "random"}}
    keys |= {"task.data": {"tokenizer": "bytes", "seq_len": 64}, "device": "cpu", "batch.size": 16}
    config = configure(keys | {"launch.nproc": 1, "accumulation.micro_batch": 16} | more)
    ((peak, _),) = measure(config, ALONE, [config])
    assert predict(config, assume(config)).stages[config.sharding.stage].memory.total == pytest.approx(peak, rel=0.1)


def test_flops_count_only_the_experts_that_a_token_goes_to(tmp_path):
    keys_of(tmp_path, "gpt_oss")
    task = HfTask({"pretrained": str(tmp_path / "base")}, {"tokenizer": "bytes", "seq_len": 15})
    attention, router, expert, head = 4 * 32 * 32, 32 * 4, 3 * 32 * 64, 32 * len(WORDS)
    weights = 2 * (attention + router + 2 * expert) + head
    assert task.flops_per_token(model_of("gpt_oss")) == 6 * weights + 12 * 2 * 32 * 8
