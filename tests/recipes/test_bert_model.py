import copy

import pytest
import torch

from gacc.launcher.config.schema import Model
from gacc.recipes.bert.model import Bert

SHAPE = Model(layers=2, hidden=32, heads=4, dropout=0.0)
VOCAB = 50
NAMES = {
    "bert.embeddings.word_embeddings": "embeddings.tokens",
    "bert.embeddings.position_embeddings": "embeddings.positions",
    "bert.embeddings.token_type_embeddings": "embeddings.types",
    "bert.embeddings.LayerNorm": "embeddings.norm",
    "bert.encoder.layer": "blocks",
    "attention.output.dense": "attention.out",
    "attention.output.LayerNorm": "attention_norm",
    "intermediate.dense": "feed_forward.up",
    "output.dense": "feed_forward.down",
    "output.LayerNorm": "feed_forward_norm",
    "cls.predictions.transform.dense": "head.transform",
    "cls.predictions.transform.LayerNorm": "head.norm",
    "cls.predictions.decoder": "head.decoder",
}


def from_transformers(state):
    ours = {}
    for name, tensor in state.items():
        if ".self.query." in name:
            tensor = torch.cat([state[name.replace("query", part)] for part in ("query", "key", "value")])
            name = name.replace("self.query", "qkv")
        elif ".self." in name or name == "cls.predictions.bias":
            continue
        for old, new in NAMES.items():
            name = name.replace(old, new)
        ours[name] = tensor
    return ours


def randomised(model):
    """Fresh biases are 0 and fresh attention is nearly uniform, which would hide mistakes in both."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model.double()


def test_logits_equal_those_of_transformers():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=VOCAB, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=128
    )
    theirs = randomised(transformers.BertForMaskedLM(config)).eval()
    ours = Bert(SHAPE.model_copy(update={"dropout": 0.1}), VOCAB).double().eval()
    ours.load_state_dict(from_transformers(theirs.state_dict()))
    tokens, types = torch.randint(VOCAB, (3, 11)), torch.randint(2, (3, 11))
    close = {"rtol": 0, "atol": 1e-10}
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, **close)
    torch.testing.assert_close(ours(tokens, types=types), theirs(tokens, token_type_ids=types).logits, **close)
    assert sum(p.numel() for p in ours.parameters()) == theirs.num_parameters()


def test_computing_only_some_positions_changes_neither_logits_nor_gradients():
    some = randomised(Bert(SHAPE, VOCAB))
    every = copy.deepcopy(some)
    tokens, positions = torch.randint(VOCAB, (2, 9)), torch.tensor([[1, 4], [2, 7]])
    logits, expected = some(tokens, positions), every(tokens)[torch.arange(2)[:, None], positions]
    torch.testing.assert_close(logits, expected)
    logits.square().sum().backward()
    expected.square().sum().backward()
    torch.testing.assert_close([p.grad for p in some.parameters()], [p.grad for p in every.parameters()])
