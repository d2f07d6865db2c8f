"""Which shipped models give another result with other micro-batches."""

from types import SimpleNamespace

import pytest
import torch

from gacc.launcher.assembly.coupling import why_split_matters

transformers = pytest.importorskip("transformers")

FACTORS = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "original_max_position_embeddings": 16}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rope", "context"), [({"rope_type": "dynamic"}, 32), ({"rope_type": "longrope", **FACTORS}, 16)]
)
def test_positions_that_stretch_matter_only_beyond_the_context(rope, context):
    sizes = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    rope = rope | {"factor": 2.0, "rope_theta": 100.0}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, max_position_embeddings=32, rope_parameters=rope)
    model = transformers.LlamaModel(config)
    tokens = torch.arange(64)[None] % 8
    alone = model(tokens[:, :8]).last_hidden_state
    for seq_len in (context, context + 1):
        changes = not torch.allclose(model(tokens[:, :seq_len]).last_hidden_state[:, :8], alone, rtol=0, atol=2e-6)
        root = SimpleNamespace(model=model, task=SimpleNamespace(data=SimpleNamespace(seq_len=seq_len)), sites=None)
        assert (why_split_matters(root) is not None) == changes == (seq_len > context)
