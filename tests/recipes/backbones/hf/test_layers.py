"""The fused layers in `transformers` models: which modules get them, and that nothing else changes."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP, LlamaRMSNorm

from gacc.launcher.model import tiles
from gacc.ops import fused
from gacc.recipes.backbones import feed_forwards
from gacc.recipes.backbones.hf import layers
from tests.recipes.backbones.hf.test_delta_net import assert_near, make


def fused_names(model):
    return {name.rpartition(".")[2] for name, module in model.named_modules() if "forward" in vars(module)}


def from_the_library(base, forward):
    return type("Changed", (base,), {"forward": forward, "__module__": base.__module__})


def mlp_of(kind=LlamaMLP, **settings):
    return kind(LlamaConfig(hidden_size=8, intermediate_size=12, num_attention_heads=1, **settings))


@pytest.mark.parametrize(
    ("model_type", "names"),
    [
        ("qwen3_5_moe_text", {"input_layernorm", "post_attention_layernorm", "shared_expert", "norm"}),
        (
            "olmo_hybrid",
            {"input_layernorm", "post_attention_layernorm", "post_feedforward_layernorm", "mlp", "norm", "o_norm"},
        ),
    ],
)
def test_a_model_keeps_its_values_and_gradients(model_type, names):
    theirs = make(model_type)
    ours = copy.deepcopy(theirs)
    layers.install(ours)
    assert fused_names(ours) == names | {"q_norm", "k_norm"}
    ids = torch.randint(2, 32, (2, 7))
    losses = [model(ids, labels=ids, use_cache=False).loss for model in (ours, theirs)]
    sum(losses).backward()
    assert_near(*losses)
    for parameter, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_near(parameter.grad, expected.grad, 2e-4)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: F.layer_norm(x, (8,), self.weight, eps=self.variance_epsilon),
        lambda self, x: self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon),
        lambda self, x: self.weight * F.rms_norm(x.unflatten(-1, (2, 4)), (4,), eps=self.variance_epsilon).flatten(-2),
        lambda self, x: LlamaRMSNorm.forward(self, x.clamp(-500, 500)),
        lambda self, x: x * (x.detach().square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt() * self.weight,
        lambda self, x, gate: LlamaRMSNorm.forward(self, x * F.silu(gate)),
        lambda self, x, gate: LlamaRMSNorm.forward(self, x) * gate.sigmoid(),
        lambda self, x: (LlamaRMSNorm.forward(self, x), x),
    ],
    ids=["centred", "epsilon", "groups", "clamp", "gradient", "gate first", "sigmoid", "pair"],
)
def test_a_norm_that_computes_something_else_is_left_alone(forward):
    norm = from_the_library(LlamaRMSNorm, forward)(8)
    layers.install(norm)
    assert not fused_names(norm)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x)),
        lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=100)) * self.up_proj(x)),
        lambda self, x: F.dropout(LlamaMLP.forward(self, x), 0.1, self.training),
    ],
    ids=["swapped", "clamp", "dropout"],
)
def test_a_feed_forward_that_computes_something_else_is_left_alone(forward):
    assert not feed_forwards.is_swiglu(mlp_of(from_the_library(LlamaMLP, forward)))


def test_only_silu_makes_a_swiglu():
    assert feed_forwards.is_swiglu(mlp_of(hidden_act="swish"))
    assert not feed_forwards.is_swiglu(mlp_of(hidden_act="gelu"))


def test_the_library_runs_when_the_fused_layers_are_off_and_in_a_pickled_model():
    model = torch.nn.Sequential(mlp_of(), LlamaRMSNorm(8))
    layers.install(model)

    def is_fused(model):
        inner = []
        with model[0].down_proj.register_forward_pre_hook(lambda _, inputs: inner.extend(inputs)):
            out = model(torch.randn(2, 8))
        return [inner[0].grad_fn.name() == "SwiGluBackward", out.grad_fn.name() == "RmsNormBackward"]

    with fused.using("reference"):
        assert all(is_fused(model)) and all(is_fused(copy.deepcopy(model)))
        assert not any(is_fused(pickle.loads(pickle.dumps(model))))
    with fused.using("plain"):
        assert not any(is_fused(model))


def test_a_norm_with_fp32_weights_is_fused_under_autocast():
    norm = LlamaRMSNorm(8)
    layers.install(norm)
    x = torch.randn(2, 8).bfloat16()
    with fused.using("reference"):
        assert norm(x).dtype == torch.float32
        with torch.autocast("cpu", torch.bfloat16):
            out = norm(x)
    assert out.grad_fn.name() == "RmsNormBackward"


def test_a_fused_feed_forward_may_still_run_in_tiles():
    block = torch.nn.ModuleDict({"mlp": mlp_of()})
    layers.install(block)
    assert [found.module for found in feed_forwards.find([block], tiles.LONG)] == [block.mlp]
