"""Gated delta-rule layers on packed sequences, against those of `transformers` on one sequence at a time."""

import copy
import pickle
from itertools import accumulate

import pytest
import torch
import transformers

from gacc.recipes.backbones.hf import delta_net
from gacc.recipes.backbones.packing import Packing

LENGTHS = [2, 150, 1, 64, 70, 3]
SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "pad_token_id": 0,
    "eos_token_id": 1,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
TYPES = {"qwen3_5_text": {}, "qwen3_5_moe_text": EXPERTS, "qwen3_next": EXPERTS, "olmo_hybrid": {}}


def make(model_type="qwen3_5_text", **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **TYPES[model_type], **more)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.4)
    return model


def layer_of(model):
    return model.model.layers[0].linear_attn


def packing_of(lengths):
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return Packing(lengths, torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), positions)


def assert_near(ours, theirs, tolerance=2e-5):
    assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("model_type", TYPES)
def test_a_packed_layer_has_the_values_and_gradients_of_each_sequence_alone(model_type):
    theirs = layer_of(make(model_type))
    theirs.A_log.data = torch.tensor([0.003, 0.1, 2.0, 16.0]).log()
    ours = copy.deepcopy(theirs)
    delta_net.install(ours)
    x = torch.randn(1, sum(LENGTHS), 16, requires_grad=True)
    grad = torch.randn_like(x)

    out = ours(x, packing=packing_of(LENGTHS))
    expected = torch.cat([theirs(sequence) for sequence in x.split(LENGTHS, 1)], 1)

    assert_near(out, expected)
    grads = torch.autograd.grad(out, [x, *ours.parameters()], grad)
    expected_grads = torch.autograd.grad(expected, [x, *theirs.parameters()], grad)
    for each, expected_each in zip(grads, expected_grads, strict=True):
        assert_near(each, expected_each, 1e-4)


@pytest.mark.parametrize("length", [1, 2, 70])
def test_without_packing_each_row_is_a_sequence(length):
    layer = layer_of(make())
    x = torch.randn(3, length, 16)
    expected = layer(x)
    delta_net.install(layer)
    assert_near(layer(x), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_packs_with_its_own_weights(duplicate):
    layer = layer_of(make())
    delta_net.install(layer)
    x = torch.randn(1, 9, 16)
    expected = layer(x, packing=packing_of([4, 5]))
    twin = duplicate(layer)
    layer.out_proj.weight.data.zero_()
    assert torch.equal(twin(x, packing=packing_of([4, 5])), expected)


def test_a_cache_or_a_mask_goes_to_the_library():
    model = make().eval()
    ids = torch.randint(2, 32, (2, 5))
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]])

    def run():
        generated = model.generate(ids, max_new_tokens=3, do_sample=False)
        return generated, model(ids, attention_mask=mask, use_cache=False).logits

    expected = run()
    delta_net.install(model)
    assert all(map(torch.equal, run(), expected))
    with pytest.raises(RuntimeError, match="packed sequences with a cache or a mask"):
        layer_of(model)(torch.randn(1, 5, 16), attention_mask=mask[:1], packing=packing_of([2, 3]))


def test_a_layer_with_another_activation_or_another_child_is_not_known():
    assert not delta_net.is_gated_delta_net(layer_of(make(hidden_act="gelu")))
    layer = layer_of(make())
    assert delta_net.is_gated_delta_net(layer)
    layer.dropout = torch.nn.Dropout()
    assert not delta_net.is_gated_delta_net(layer)


def test_a_layer_that_the_library_has_changed_gets_its_own_forward_back(monkeypatch):
    model = make()
    delta_net.install(model)
    layer = layer_of(model)

    def verify():
        rows = torch.arange(16).view(2, 8)
        return delta_net.verify(
            model, lambda batch: model(batch["tokens"], use_cache=False).logits, rows, torch.float32
        )

    assert verify()
    assert "forward" in vars(layer)
    forward = type(layer).forward
    monkeypatch.setattr(type(layer), "forward", lambda *args, **options: 1.01 * forward(*args, **options))
    assert not verify()
    assert "forward" not in vars(layer)
