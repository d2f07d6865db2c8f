"""Imported configs train as their numbers say."""

import json
import math
from pathlib import Path

import pytest

pytest.importorskip("transformers")

from gacc.launcher.checkpoint import directory
from gacc.launcher.config.compose import Composer
from tests.cli import gacc_here
from tests.launcher.checkpoint.runs import ALONE, _train, rows
from tests.ranks import on_ranks
from tests.recipes.data.chat.styles import conversations
from tests.recipes.samples import write_rows
from tests.recipes.sft import jobs

pytestmark = pytest.mark.slow

AXOLOTL_LORA = """
base_model: model
datasets:
  - {path: chats.jsonl, type: chat_template}
val_set_size: 0.2
sequence_len: 256
adapter: lora
lora_r: 3
lora_alpha: 6
lora_target_modules: [q_proj, v_proj]
micro_batch_size: 2
gradient_accumulation_steps: 2
num_epochs: 2
learning_rate: 1e-2
warmup_ratio: 0.25
evals_per_epoch: 2
"""
FACTORY_FULL = """
model_name_or_path: model
stage: sft
finetuning_type: full
dataset: chats,sums
cutoff_len: 256
per_device_train_batch_size: 1
gradient_accumulation_steps: 3
num_train_epochs: 1
learning_rate: 1.0e-3
deepspeed: zero.json
"""
FACTORY_DPO = """
model_name_or_path: model
stage: dpo
dataset: pairs
cutoff_len: 256
val_size: 3
lora_rank: 2
pref_beta: 0.5
per_device_train_batch_size: 3
max_steps: 4
lr_scheduler_type: constant_with_warmup
warmup_steps: 2
eval_steps: 2
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folders of the three runs, which train on two ranks."""
    folder = tmp_path_factory.mktemp("theirs")
    jobs.write(folder / "model")
    write_rows(folder / "chats.jsonl", conversations(20))
    write_rows(folder / "sums.jsonl", [{"instruction": f"{n} + 1", "output": f"{n + 1}"} for n in range(4)])
    write_rows(folder / "pairs.jsonl", [{"prompt": f"{n} + 1", "chosen": "yes", "rejected": "no"} for n in range(15)])
    info = {name: {"file_name": f"../{name}.jsonl"} for name in ("chats", "sums", "pairs")}
    (folder / "data").mkdir()
    (folder / "data/dataset_info.json").write_text(json.dumps(info))
    (folder / "zero.json").write_text(json.dumps({"zero_optimization": {"stage": 2}, "train_batch_size": 6}))

    configs = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder / "model")  # Away from the files, whose paths are then written in full.
        patch.syspath_prepend(folder)
        for name, text in {"lora": AXOLOTL_LORA, "full": FACTORY_FULL, "dpo": FACTORY_DPO}.items():
            theirs = folder / f"{name}.yml"
            theirs.write_text(text.replace(": model", f": {folder / 'model'}"))
            Path("mine.yaml").write_text(gacc_here("import", theirs).out)
            composer = Composer(base="mine.yaml")
            configs[name] = composer.validate(composer.compose([f"run.dir={folder / name}", "device=cpu"]))
    on_ranks(2, _train, {}, list(configs.values()), None)
    return {name: folder / name for name in configs}


def column(run, name, kind="train"):
    return [row[name] for row in rows(run) if row["kind"] == kind]


def manifest(run):
    return directory.open_path(run, "", ALONE).manifest


def shapes(run):
    """Those of the first block's tensors, by the ends of their names."""
    tensors = manifest(run).tensors
    return {name.partition("layers.0.")[2]: tensor.shape for name, tensor in tensors.items() if "layers.0." in name}


def test_axolotl_with_lora(runs):
    run = runs["lora"]
    assert column(run, "samples") == [4] * 8, "Two epochs of the 16 rows that are not held out."
    cosine = [(1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)]
    assert column(run, "lr") == pytest.approx([1e-2 * share for share in [0.5, 1, *cosine]])
    assert column(run, "step", "eval") == [2, 4, 6, 8]
    assert {name: shape for name, shape in shapes(run).items() if "lora_" in name} == {
        "self_attn.q_proj.lora_A.weight": (3, 24),
        "self_attn.q_proj.lora_B.weight": (32, 3),
        "self_attn.v_proj.lora_A.weight": (3, 24),
        "self_attn.v_proj.lora_B.weight": (16, 3),
    }


def test_llama_factory_on_two_datasets_with_deepspeed(runs):
    run = runs["full"]
    assert column(run, "samples") == [6] * 4 and not column(run, "step", "eval")
    assert column(run, "lr") == pytest.approx([1e-3, 0.75e-3, 0.5e-3, 0.25e-3])
    sources = manifest(run).states["mix"]["sources"]
    assert [source["weight"] for source in sources] == [5, 1], "As 20 rows are to 4."
    assert shapes(run)["self_attn.q_proj.weight"] == (32, 24)


def test_llama_factory_with_dpo(runs):
    run = runs["dpo"]
    assert column(run, "samples") == [3] * 4 and column(run, "step", "eval") == [2, 4]
    assert column(run, "lr") == pytest.approx([2.5e-5, 5e-5, 5e-5, 5e-5])
    assert column(run, "loss")[0] == pytest.approx(math.log(2))
    ranks = [shape[0] for name, shape in shapes(run).items() if "lora_A" in name]
    assert ranks == [2] * 7
