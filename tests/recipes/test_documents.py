"""`data.mask_documents`, against `transformers` on one document at a time."""

import itertools

import numpy as np
import pytest
import torch

from gacc.launcher.errors import InputError
from gacc.launcher.plan.hardware import assume
from gacc.launcher.plan.predict import predict
from gacc.recipes.hf import HfTask
from gacc.recipes.objectives import causal
from tests import ranks
from tests.recipes.backbones.llama import folders
from tests.recipes.data.corpora import corpus
from tests.recipes.data.token_writers import nanogpt
from tests.recipes.samples import WORDS, reviews, write_model, write_rows, write_tokenizer
from tests.recipes.sft import jobs

transformers = pytest.importorskip("transformers")

STEPS, SIZE, LENGTH, LR = 3, 5, 16, 0.02
RUN = {"optimizer": "sgd", "optimizer.lr": LR, "clip.max_norm": None, "train.steps": STEPS, "batch.size": SIZE}
ROWS = reviews(60, 0)
END, FIRST = WORDS.index("[END]"), WORDS.index("[CLS]")


@pytest.mark.parametrize(
    ("marks", "row", "expected"),
    [
        ((None, 0), [7, 0, 8, 9, 0, 0, 6], [[7, 0], [8, 9, 0], [0], [6]]),
        ((1, 0), [7, 0, 1, 8, 1, 9, 0], [[7, 0], [1, 8], [1, 9, 0]]),
        ((0, 0), [7, 0, 0, 8, 0, 9, 5], [[7, 0], [0, 8], [0, 9, 5]]),
    ],
)
def test_a_document_starts_at_its_first_token_or_after_the_end_of_the_last(marks, row, expected):
    batch = causal.documents([np.array(row)] * 2, *marks)
    labels = [label for part in expected for label in (*part[1:], -100)][:-1]
    places = [place for part in expected for place in range(len(part))][:-1]
    assert (batch["tokens"].tolist(), batch["labels"].tolist()) == ([row[:-1] * 2], [labels * 2])
    assert batch["position_ids"].tolist() == [places * 2]
    assert batch["cu_seqlens"].tolist() == [0, *itertools.accumulate(batch["lengths"])]
    assert [place for length in batch["lengths"] for place in range(length)] == places * 2


def apart(folder, first):
    """The losses of a plain run, and its last on all the windows, with each document's part of a window run alone."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    documents = [[*first, *map(WORDS.index, row["text"].split()), END] for row in ROWS]
    stream = [(number, id) for number, ids in enumerate(documents) for id in ids][: None if first else -1]

    def loss(windows):
        parts = [itertools.groupby(stream[i * LENGTH : (i + 1) * LENGTH + 1], lambda x: x[0]) for i in windows]
        rows = [torch.tensor([[id for _, id in part]]) for window in parts for _, part in window]
        sums = [model(row, labels=row).loss * (row.numel() - 1) for row in rows if row.numel() > 1]
        return sum(sums) / sum(row.numel() - 1 for row in rows)

    optimizer, losses = torch.optim.SGD(model.parameters(), LR), []
    for step in range(STEPS):
        optimizer.zero_grad()
        (value := loss(range(step * SIZE, (step + 1) * SIZE))).backward()
        optimizer.step()
        losses.append(value.item())
    return [*losses, loss(range((len(stream) - 1) // LENGTH)).item()], [id for _, id in stream]


def keys_of(target, folder, path):
    data = {"path": str(path), "eval_path": str(path), "seq_len": LENGTH, "mask_documents": True}
    model = {"pretrained": str(folder), "dropout": 0.0}
    return RUN | {"task._target_": f"gacc.recipes.{target}", "task.model": model, "task.data": data}


@pytest.mark.slow
def test_the_loss_is_that_of_the_documents_run_apart(tmp_path):
    path, runs = write_rows(tmp_path / "rows.jsonl", ROWS), []
    folders.write(llama := tmp_path / "llama", "qwen3", **folders.TYPES["qwen3"])
    write_tokenizer(llama, first="[CLS]")
    write_model(gpt := tmp_path / "gpt", "gpt2", std=0.2)
    for target, folder, first in (("llama.causal_lm", llama, [FIRST]), ("gpt.GptTask", gpt, [])):
        expected, ids = apart(folder, first)
        keys = keys_of(target, folder, path)
        layouts = [{"sharding.stage": 3, "activation_checkpointing": True}, {"pipeline.stages": 2}]
        runs += [(keys | layout | {"accumulation.steps": 2}, expected) for layout in layouts]
        runs += [(keys_of(target, folder, nanogpt(folder / "ids", ids)), expected)]
        runs += [(keys_of("hf.HfTask", folder, path), expected)]
        config = ranks.configure(keys)
        assert predict(config, assume(config)).counts_activations
    for (keys, expected), result in zip(runs, ranks.train_each(2, [keys for keys, _ in runs]), strict=True):
        assert result.column("loss") + result.column("eval_loss", "eval") == pytest.approx(expected, abs=1e-4), keys
        assert result.warnings == []


def test_what_cannot_keep_documents_apart_is_refused(tmp_path, caplog):
    with pytest.raises(InputError, match="the tokenizer bytes has none"):
        corpus(None, mask_documents=True).document_marks()
    with pytest.raises(InputError, match="for a causal model on packed text"):
        corpus(None, "masked", mask_documents=True)
    bloom = jobs.write(tmp_path, "bloom")
    with pytest.raises(InputError, match="mask_documents cannot keep documents apart in it, since it"):
        HfTask({"pretrained": str(bloom)}, {"mask_documents": True}).blank_model()
    write_tokenizer(tmp_path / "words")
    unmarked, keys = nanogpt(tmp_path / "a", [7] * 99), {"tokenizer": str(tmp_path / "words"), "mask_documents": True}
    with pytest.raises(InputError, match=r"a\.bin shows no \[END\], so data\.mask_documents cannot keep"):
        corpus(unmarked, **keys).dataset("train")
    corpus(nanogpt(tmp_path / "b", [7] * 98 + [5]), eval_path=str(unmarked), **keys).describe()
    assert "a.bin shows no [END]" in caplog.text
