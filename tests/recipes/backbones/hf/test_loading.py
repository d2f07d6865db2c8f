"""A model that is built on the meta device and filled by slices is the one that `from_pretrained` gives."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from gacc.launcher.checkpoint.lazy_state import LazyTensor  # noqa: E402
from gacc.launcher.errors import InputError  # noqa: E402
from gacc.launcher.model import meta  # noqa: E402
from gacc.launcher.model.first_weights import in_chunks  # noqa: E402
from gacc.recipes.backbones.hf.slices import Computed, weight_source  # noqa: E402
from gacc.recipes.backbones.hf.traced import Traced  # noqa: E402
from gacc.recipes.hf import HfTask  # noqa: E402
from gacc.recipes.hub.stored import StoredTensor  # noqa: E402
from tests.recipes.backbones.hf.models import auto_of, task_of, write  # noqa: E402
from tests.recipes.samples import WORDS, edit_json, edit_weights, write_model, write_tokenizer  # noqa: E402
from tests.sweep import filled_by_slices, tensors_of, unequal  # noqa: E402

EMBEDDING, HEAD = "transformer.wte.weight", "lm_head.weight"


def renamed(old, new):
    return lambda weights: {name.replace(old, new): tensor for name, tensor in weights.items()}


def deferred(task):
    with meta.deferring():
        return task.model()


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        pytest.param("llama", lambda weights: {name: x.bfloat16() for name, x in weights.items()}, id="bf16"),
        pytest.param("gpt2", renamed("transformer.", ""), id="the base model's names"),
        pytest.param("gpt2", lambda weights: weights | {HEAD: weights[EMBEDDING].clone()}, id="a tie stored twice"),
        pytest.param("gpt2", lambda weights: weights | {HEAD: weights[EMBEDDING] + 1}, id="a tie that differs"),
        pytest.param("gpt2", renamed(EMBEDDING, HEAD), id="a tie stored as the head"),
        pytest.param("bert", renamed("LayerNorm.weight", "LayerNorm.gamma"), id="legacy names"),
        pytest.param("mixtral", dict, id="fused experts"),
        pytest.param("deepseek_v3", dict, id="saved buffers"),
    ],
)
def test_slices_give_the_tensors_of_from_pretrained(tmp_path, kind, change):
    write(tmp_path, kind)
    edit_weights(tmp_path, change)
    task = task_of(tmp_path)
    assert all(parameter.is_meta for parameter in deferred(task).parameters())
    theirs = auto_of(kind).from_pretrained(tmp_path, dtype=torch.float32)
    assert not unequal(tensors_of(filled_by_slices(task)), tensors_of(theirs))
    assert "first weights" not in task.describe()


def test_a_slice_of_fused_experts_reads_only_its_own_expert(tmp_path, monkeypatch):
    write(tmp_path, "mixtral")
    read, rows = [], StoredTensor.rows
    monkeypatch.delattr(StoredTensor, "load")
    monkeypatch.setattr(StoredTensor, "rows", lambda self, *span: read.append(self.key) or rows(self, *span))
    task, name = task_of(tmp_path), "model.layers.1.mlp.experts.gate_up_proj"
    shape = deferred(task).get_parameter(name).shape
    task.initialise(name, shape).fill(name, 2 * shape[1:].numel(), torch.empty(shape[1:].numel()))
    assert read == [f"model.layers.1.block_sparse_moe.experts.2.{matrix}.weight" for matrix in ("w1", "w3")]


def test_the_parts_of_a_fused_matrix_are_read_by_slices(tmp_path, monkeypatch):
    write(tmp_path, "nomic_bert")
    monkeypatch.delattr(StoredTensor, "load")
    theirs = auto_of("nomic_bert").from_pretrained(tmp_path)
    assert not unequal(tensors_of(filled_by_slices(task_of(tmp_path))), tensors_of(theirs))


def test_added_tokens_grow_a_head_that_is_stored_untied(tmp_path):
    old = write_model(tmp_path, "gpt2", tie_word_embeddings=False).state_dict()
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    write_tokenizer(tmp_path, added=["[E1]"])
    (path := tmp_path / "added.txt").write_text(f"[E1] {' '.join(WORDS[6:])}\n" * 20)
    model = filled_by_slices(HfTask({"pretrained": str(tmp_path)}, {"path": str(path), "seq_len": 16}))
    for name in EMBEDDING, HEAD:
        torch.testing.assert_close(model.get_parameter(name), torch.cat([old[name], old[name].mean(0, keepdim=True)]))


def test_added_tokens_grow_a_table_that_is_converted():
    stored = torch.randn(3, 4)
    source = weight_source(Traced(stored.to("meta"), LazyTensor.of(stored)).t(), (6, 3))
    source.fill("table", 7, values := torch.empty(11))
    assert torch.equal(values, torch.cat([stored.t(), stored.t().mean(0).expand(2, -1)]).flatten()[7:])


def test_a_head_that_starts_anew_is_the_same_whole_and_deferred(tmp_path, caplog):
    write(tmp_path, "bert")
    edit_weights(tmp_path, lambda weights: {name: x for name, x in weights.items() if not name.startswith("cls.")})
    task = task_of(tmp_path)
    model = filled_by_slices(task)
    assert "which start anew" in caplog.text and "first weights" not in task.describe()
    assert model.cls.predictions.transform.dense.weight.std().item() == pytest.approx(0.02, rel=0.2)
    assert not unequal(tensors_of(model), tensors_of(task.model()))


def test_a_model_that_changes_its_weights_as_it_loads_is_built_whole(tmp_path, monkeypatch):
    old = write_model(tmp_path, "llama").lm_head.weight

    def double_the_head(model, module):
        if module is model:
            model.lm_head.weight.mul_(2)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "_init_weights", double_the_head)
    task = task_of(tmp_path)
    assert torch.equal(deferred(task).lm_head.weight, 2 * old)
    assert "builds the whole model, since transformers runs aten.mul_" in task.describe()["first weights"]


def cut_a_shard(folder, keep):
    auto_of("mixtral").from_pretrained(folder).save_pretrained(folder, max_shard_size="100KB")
    (folder / "model.safetensors").unlink(missing_ok=True)
    shard = sorted(folder.glob("model-*"))[-1]
    shard.write_bytes(shard.read_bytes()[:-8]) if keep else shard.unlink()


def configured(**settings):
    return lambda folder: edit_json(folder / "config.json", **settings)


def stored_as(dtype, part):
    return lambda folder: edit_weights(folder, lambda w: {n: x.to(dtype) if part in n else x for n, x in w.items()})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: cut_a_shard(folder, keep=False), r"names model-\d+-of-\d+.safetensors, which is not there"),
        (lambda folder: cut_a_shard(folder, keep=True), r"cannot read .*model-\d+-of"),
        (configured(intermediate_size=1 << 20), r"down_proj has the shape \(4, 32, 64\), and its config.json calls"),
        (configured(quantization_config={"quant_method": "gptq"}), "it is quantised with GPTQ"),
        (stored_as(torch.float8_e4m3fn, "experts.1.w2"), "experts.1.w2.weight is quantised, as F8_E4M3"),
        (configured(rope_parameters={"rope_type": "spiral", "rope_theta": 1e4}), "the rotary type 'spiral'"),
        (lambda folder: edit_weights(folder, renamed("experts.1.w3", "other")), "cannot load this mixtral.*conversion"),
    ],
)
def test_bad_files_are_named_before_any_weight_is_read(tmp_path, monkeypatch, spoil, message):
    write(tmp_path, "mixtral")
    spoil(tmp_path)
    monkeypatch.delattr("gacc.recipes.backbones.hf.loading.load")
    with pytest.raises(InputError, match=message):
        deferred(task_of(tmp_path))


def test_a_converted_tensor_is_made_once_for_the_chunks_of_a_slice():
    values, made, out = torch.randn(3, 4), [], torch.empty(12)
    source = Computed(lambda: made.append(1) or values.t())
    with in_chunks():
        for start in range(0, 12, 4):
            source.fill("weight", start, out[start : start + 4])
    assert out.equal(values.t().flatten()) and len(made) == 1
    source.fill("weight", 0, out)
    assert len(made) == 2
