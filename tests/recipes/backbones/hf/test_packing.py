"""Models from `transformers` on a packed row, against their own eager attention on one sequence at a time."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn

transformers = pytest.importorskip("transformers")

from gacc.launcher.model import blocks, dropout  # noqa: E402
from gacc.launcher.model.torch_dropout import KeyedDropout  # noqa: E402
from gacc.recipes.backbones.hf import delta_net, packing, reach  # noqa: E402
from gacc.recipes.objectives import batches  # noqa: E402
from tests.recipes import tiny  # noqa: E402
from tests.recipes.backbones.hf.models import task_of, write  # noqa: E402
from tests.recipes.samples import WORDS, first_batch  # noqa: E402

LENGTHS = [3, 1, 23, 2, 12]
WINDOW = {"sliding_window": 9}
"""Longer than the trial's rows, and shorter than some sequences."""
WINDOW_THEN_FULL = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
PICKS = {"index_topk": 9}
SETTINGS = {
    "gemma2": WINDOW,
    "gpt_oss": WINDOW,
    "phimoe": WINDOW,
    "moshi": WINDOW,
    "recurrent_gemma": {"attention_window_size": 9, "block_types": ["recurrent", "attention"]},
    "qwen2_moe": WINDOW_THEN_FULL | {"use_sliding_window": True},
    "gemma4_text": WINDOW | {"per_layer_config": {1: {"head_dim": 512}}},
    "llama4_text": {"attention_chunk_size": 9, "floor_scale": 9},
    "glm_moe_dsa": PICKS | {"indexer_types": ["full", "shared"]},
    "hy_v4": PICKS,
    "qwen4_exp_text": {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "split_ngram_parts": 1},
}


def slow(*kinds):
    return [pytest.param(kind, marks=pytest.mark.slow) for kind in kinds]


def make(kind, **settings):
    config = tiny.config_of(kind, "causal", **SETTINGS.get(kind, {}) | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def logits(model, batch):
    return model(**packing.inputs(batch), use_cache=False).logits


def for_packing(model):
    """A copy that has passed the trial."""
    model = copy.deepcopy(model)
    delta_net.install(model)
    before = packing.enable(model)
    with torch.no_grad():
        rows = torch.randint(1, len(WORDS), (2, 8))
        packing.verify(model, functools.partial(logits, model), rows, before, torch.float32)
    return model


def packed(model, tokens, lengths=LENGTHS):
    return logits(model, batches.packed(tokens.numpy(), lengths))


def one_at_a_time(model, tokens, lengths=LENGTHS):
    return torch.cat([logits(model, {"tokens": sequence[None]}) for sequence in tokens.split(lengths)], 1)


def assert_same(ours, our_model, theirs, their_model):
    """Compares two sets of logits, and the gradient of each of their models' parameters."""
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    weights = torch.randn_like(theirs)
    ours.backward(weights)
    theirs.backward(weights)
    for (name, own), other in zip(our_model.named_parameters(), their_model.parameters(), strict=True):
        if other.grad is not None:
            assert (own.grad - other.grad).norm() <= 1e-4 + 1e-4 * other.grad.norm(), name


def some_tokens():
    return torch.randint(len(WORDS), (sum(LENGTHS),))


@pytest.mark.parametrize(
    "kind",
    [
        *("gemma2", "gpt_oss", "deepseek_v3", "llama4_text", "phimoe", "roberta", "jamba"),
        *slow("gemma4_text", "qwen2_moe", "moshi", "recurrent_gemma", "glm_moe_dsa", "hy_v4", "qwen4_exp_text"),
        *slow("rwkv", "minimax", "zaya", "lfm2_moe", "qwen3_next"),
    ],
)
def test_packed_values_and_gradients(kind):
    theirs = make(kind)
    ours = for_packing(theirs)
    tokens = some_tokens()
    assert_same(packed(ours, tokens), ours, one_at_a_time(theirs, tokens), theirs)
    with torch.no_grad():
        rows = {"tokens": tokens[:40].view(2, 20)}
        torch.testing.assert_close(logits(ours, rows), logits(theirs, rows), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("kind", "mode"), [("mamba", True), ("stablelm", True), ("gemma2", "selective")])
def test_a_recomputed_block_has_its_own_batchs_packing(kind, mode):
    theirs = make(kind)
    ours = for_packing(theirs)
    blocks.wrap(ours, blocks.listed(ours), compiled=False, recomputed=mode)
    tokens = some_tokens()
    both = [LENGTHS, LENGTHS[::-1]]
    our_logits = torch.cat([packed(ours, tokens, lengths) for lengths in both])
    assert_same(our_logits, ours, torch.cat([one_at_a_time(theirs, tokens, lengths) for lengths in both]), theirs)


@pytest.mark.parametrize("kind", slow("gpt_oss", "stablelm", "lfm2_moe", "llama4_text"))
def test_compiled_blocks(kind):
    torch.compiler.reset()
    theirs = make(kind)
    ours = for_packing(theirs)
    for block in blocks.listed(ours):
        block.forward = torch.compile(block.forward, backend="eager")
    tokens = some_tokens()
    for lengths in LENGTHS, LENGTHS[::-1]:
        assert_same(packed(ours, tokens, lengths), ours, one_at_a_time(theirs, tokens, lengths), theirs)


def test_dropout_inside_a_mixer_is_keyed_by_the_sample():
    model = for_packing(make("llama4_text", attention_dropout=0.3)).train()
    for block in blocks.listed(model):
        block.self_attn.o_proj.register_forward_pre_hook(lambda _, inputs: nn.functional.dropout(inputs[0], 0.5))
    sites = dropout.Sites(model, blocks.listed(model), torch.device("cpu"), False, KeyedDropout)
    tokens = some_tokens()
    with sites.forward(range(len(LENGTHS)), LENGTHS):
        together = packed(model, tokens)
    for seed, (sequence, own) in enumerate(zip(tokens.split(LENGTHS), together.split(LENGTHS, 1), strict=True)):
        with sites.forward([seed], None):
            torch.testing.assert_close(own, logits(model, {"tokens": sequence[None]}))
    assert not sites.unkeyed


def test_a_copy_keeps_sequences_apart_with_its_own_weights():
    model = for_packing(make("mamba"))
    tokens = some_tokens()
    expected = one_at_a_time(model, tokens)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    nn.init.zeros_(model.backbone.layers[0].mixer.in_proj.weight)
    for other in copies:
        torch.testing.assert_close(packed(other, tokens), expected)


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("bloom", {}, "its attention cannot be replaced"),
        ("falcon", {"alibi": True}, "its attention has a bias"),
        ("bart", {}, "it takes no position ids"),
        ("doge", {}, "its attention has a mask of its own"),
        ("deepseek_v4", {}, "it has heavily_compressed_attention layers"),
    ],
)
def test_a_reason_that_needs_no_weights(kind, settings, reason):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny.config_of(kind, "causal", **settings))
    with pytest.raises(packing.Unpackable, match=reason):
        packing.enable(model)


@pytest.mark.parametrize("kind", ["phimoe", "llama4_text"])
def test_the_trial_finds_a_window_or_chunk_that_packing_would_miss(kind, monkeypatch):
    monkeypatch.setattr(reach, "note", lambda _: None)
    with pytest.raises(packing.Unpackable, match="its masks have other windows than its layers"):
        for_packing(make(kind))


def test_the_trial_finds_a_mixer_that_packing_would_miss():
    model = make("gemma2")
    model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, out: out.cumsum(1))
    with pytest.raises(packing.Unpackable, match="would see the one before it"):
        for_packing(model)


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_unpacked_rows_get_the_cap_or_the_sinks_from_gaccs_attention(tmp_path, kind):
    write(tmp_path, kind)
    task = task_of(tmp_path)
    model, batch = task.model(), first_batch(task)
    task.verify(model)
    assert model.config._attn_implementation == packing.NAME
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    expected = theirs(batch["tokens"], labels=batch["labels"], shift_labels=batch["labels"]).loss
    torch.testing.assert_close(task.loss(model, batch) / task.count(batch), expected)
