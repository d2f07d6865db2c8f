"""Conversations that are several sequences, against `transformers` on one reply at a time."""

import json

import pytest
import torch

from gacc.launcher.assembly.job import build_job
from tests.cli import gacc_here, metrics
from tests.launcher.checkpoint.runs import ALONE, go_each
from tests.ranks import configure, on_ranks
from tests.recipes.data.chat.styles import OTHER_LAST_END, TEMPLATES, conversations
from tests.recipes.samples import write_rows
from tests.recipes.sft.jobs import LORA, LR, MOMENTUM, SIZE, STEPS, keys_of, write
from tests.recipes.sft.test_commands import _checked
from tests.recipes.sft.test_training import PIPELINE, die_after_two_checkpoints

transformers = pytest.importorskip("transformers")

BY_TOKENS = {"accumulation.micro_tokens": 100}
STYLES = {"reasoning": TEMPLATES["qwen3"], "other end": OTHER_LAST_END.replace("<|final|>", "<|eot_id|>")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("model"))
    rows = conversations(STEPS * SIZE + 2)
    for row in rows:
        for question, reply in zip(row["messages"][::2], row["messages"][1::2], strict=True):
            reply["content"] = f"<think>\n{question['content']}\n</think>\n\n{reply['content']}"
    write_rows(folder / "train.jsonl", rows)
    for style, template in STYLES.items():
        (folder / f"{style}.jinja").write_text(template)
    return folder


def keys(folder, style="reasoning", **data):
    return keys_of(folder, chat_template=str(folder / f"{style}.jinja"), **data) | {"eval.prompts": []}


def their_losses(folder, style):
    """Each reply is a forward of its own, on its prompt and on what it adds to that as the last turn."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, chat_template=STYLES[style])
    rows = [json.loads(line)["messages"] for line in (folder / "train.jsonl").open()]
    optimizer = torch.optim.SGD(model.parameters(), LR, MOMENTUM)
    for step in range(STEPS):
        total = count = 0
        for messages in rows[step * SIZE : (step + 1) * SIZE]:
            for turn in range(1, len(messages), 2):
                prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
                ids = tokenizer.apply_chat_template(messages[: turn + 1])["input_ids"][:-1]
                reply = ids[len(prompt) :]
                labels = torch.tensor([[-100] * len(prompt) + reply])
                total += len(reply) * model(input_ids=torch.tensor([prompt + reply]), labels=labels).loss
                count += len(reply)
        optimizer.zero_grad()
        (total / count).backward()
        optimizer.step()
        yield (total / count).item()


def losses(run):
    rows = [row for row in metrics(run) if row["kind"] == "train"]
    assert {row["samples"] for row in rows} == {SIZE}
    return [row["loss"] for row in rows]


def test_the_sequences_of_a_sample_keep_to_the_limit_of_a_micro_batch(folder):
    job = build_job(configure(keys(folder) | BY_TOKENS), ALONE)
    micro_batches = job.state.train[0, STEPS * SIZE]
    longest = max(map(job.root.task.length, job.state.train.samples))
    assert max(each.tokens for each in micro_batches) <= 100 < longest
    assert len({index for each in micro_batches for index in each.indices}) == STEPS * SIZE


@pytest.mark.slow
def test_every_layout_gives_the_loss_of_each_reply_after_its_own_prompt(folder, tmp_path):
    cases = [
        ("reasoning", {}, {"sharding.stage": 0}),
        ("reasoning", {}, {"sharding.stage": 3, "data.workers": 1} | BY_TOKENS),
        ("reasoning", {"packing": False}, {"sharding.stage": 2} | BY_TOKENS),
        ("reasoning", {}, PIPELINE | BY_TOKENS),
        ("other end", {}, {"sharding.stage": 1} | BY_TOKENS),
    ]
    runs = [
        (tmp_path / str(index), keys(folder, style, **data) | more) for index, (style, data, more) in enumerate(cases)
    ]
    wanted = {style: list(their_losses(folder, style)) for style in STYLES}
    for case, (run, _), outcome in zip(cases, runs, go_each(2, runs), strict=True):
        assert not isinstance(outcome, Exception), (case, outcome)
        assert losses(run) == pytest.approx(wanted[case[0]], abs=1e-4), case


@pytest.mark.slow
def test_with_dropout_a_killed_run_resumes_on_another_layout(folder, tmp_path):
    common = LORA | {"lora.dropout": 0.3, "checkpoint.every": 1}
    go_each(1, [(tmp_path / "whole", keys(folder) | common)])
    with pytest.raises(RuntimeError, match="-9"):
        go_each(3, [(tmp_path / "run", keys(folder) | common | {"sharding.stage": 3})], die_after_two_checkpoints)
    go_each(2, [(tmp_path / "run", keys(folder, packing=False) | common | BY_TOKENS)])
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "whole"), abs=1e-5)


@pytest.mark.slow
def test_check_and_plan_follow_the_sequences(folder):
    assert on_ranks(2, _checked, keys(folder) | LORA | BY_TOKENS | {"lora.dropout": 0.3}) == [[], []]
    line = ["+recipe=sft", f"model.pretrained={folder}", f"data.path={folder}/train.jsonl"]
    planned = gacc_here("plan", *line, f"data.chat_template={folder}/reasoning.jinja", "accumulation.micro_tokens=100")
    assert planned.status == 0 and "sequences, so that each reply" in " ".join(planned.out.split())
