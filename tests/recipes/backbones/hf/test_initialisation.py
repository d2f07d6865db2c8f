import pytest
import torch

pytest.importorskip("transformers")

import transformers

from gacc.launcher.model import meta
from tests.recipes.backbones.hf.models import auto_of, task_of, write
from tests.recipes.samples import edit_json
from tests.sweep import filled_by_slices, tensors_of, unequal


def random_task(folder, kind, **settings):
    write(folder, kind)
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", **settings)
    return task_of(folder, init="random")


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "modernbert", "apertus"])
def test_a_random_start_has_the_distributions_of_transformers(tmp_path, kind):
    task = random_task(tmp_path, kind, initializer_range=0.1)
    torch.manual_seed(0)
    ours, theirs = (
        tensors_of(filled_by_slices(task)),
        tensors_of(auto_of(kind).from_config(task.backbone.model_config(task.model_spec()))),
    )
    assert ours.keys() == theirs.keys() and "first weights" not in task.describe()
    for name in unequal(ours, theirs):
        assert torch.equal(ours[name] == 0, theirs[name] == 0), name  # A padding token's row.
        assert ours[name].std().item() == pytest.approx(theirs[name].std().item(), rel=5 / ours[name].numel() ** 0.5)


def test_a_random_start_depends_only_on_the_seed_the_name_and_the_index(tmp_path):
    task = random_task(tmp_path, "llama", quantization_config={"quant_method": "gptq"})
    torch.manual_seed(1)
    whole = tensors_of(task.model())
    torch.rand(3)
    assert not unequal(whole, tensors_of(filled_by_slices(task)))
    torch.manual_seed(2)
    assert unequal(whole, tensors_of(task.model())) == sorted(name for name, x in whole.items() if x.dim() == 2)
    assert not hasattr(task.backbone.model_config(task.model_spec()), "quantization_config")
    torch.manual_seed(1)
    edit_json(tmp_path / "config.json", num_hidden_layers=1)
    shallow = tensors_of(task_of(tmp_path, init="random").model())
    assert not unequal(shallow, {name: whole[name] for name in shallow})


def test_a_tensor_that_is_drawn_and_then_replaced_starts_as_its_replacement(tmp_path, monkeypatch):
    task = random_task(tmp_path, "llama")
    initialise = transformers.LlamaForCausalLM._init_weights

    def with_a_new_head(self, module):
        initialise(self, module)
        if module is self and not self.lm_head.weight.is_meta:
            self.lm_head.weight.data = torch.full(self.lm_head.weight.shape, 0.5)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "_init_weights", with_a_new_head)
    assert (filled_by_slices(task).lm_head.weight == 0.5).all()


def test_a_large_random_model_is_described_without_its_memory(tmp_path):
    task = random_task(tmp_path, "llama", intermediate_size=1 << 24)
    with meta.deferring():
        model = task.model()
    assert all(parameter.is_meta for parameter in model.parameters()) and model.num_parameters() > 3e9
    start = task.initialise("model.layers.1.mlp.up_proj.weight", (1 << 24, 32))
    assert isinstance(start, torch.distributions.Normal) and start.scale == 0.02
