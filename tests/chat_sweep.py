"""The `chat` style of `python -m tests.sweep`: a model through `+recipe=sft` with LoRA, its exports and stages."""

import itertools
import json
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from gacc.launcher.assembly.instantiate import make_task
from gacc.launcher.check.dropout import switch_off
from gacc.launcher.errors import InputError
from gacc.launcher.model import routing
from gacc.recipes.backbones.hf import experts
from tests.cli import gacc_here, metrics, read_config
from tests.recipes import tiny
from tests.recipes.samples import WORDS, edit_json, reviews, write_rows

TEMPLATE = "{% for x in messages %}{{ '[CLS] ' if x.role == 'user' else '[SEP] ' }}{{ x.content }} [END] {% endfor %}"
TEMPLATE += "{{ '[SEP] ' if add_generation_prompt }}"
TABLES = ("embed", "wte", "lm_head")
PROMPTS = ["good", "the film was really quite a story and very fine", "a bad film"]
NEW_TOKENS = 14
WINDOW_ONLY_IN_CACHE = ("moshi",)
"""Their text is compared with that of `generate`, and the others' with forwards of whole rows."""


@dataclass
class Findings:
    """What a type gets. Each `why` is empty if it gets that."""

    why_padded: str
    chunks: bool
    has_token_rows: bool
    groups_experts: bool
    why_unsplit: str
    why_only_merged: str
    cached_rows: int
    cached_rows_in_stages: int

    def __str__(self):
        notes = [self.why_padded or "packed", "chunked loss" * self.chunks, "with token rows" * self.has_token_rows]
        notes += ["grouped experts" * self.groups_experts, "pipeline" * (not self.why_unsplit)]
        notes += [f"only merged, since {self.why_only_merged}" * bool(self.why_only_merged)]
        notes += ["cache" * bool(self.cached_rows), "a row at a time" * (self.cached_rows == 1)]
        notes += ["less cache in stages" * (self.cached_rows_in_stages < self.cached_rows and not self.why_unsplit)]
        return "; ".join(filter(None, notes))

    def __contains__(self, words):
        return words in str(self)


def why_unsplit(task):
    """Empty if two pipeline stages pass their trials, and give the loss and the gradients of the whole model."""
    model = task.model()
    try:
        first, last = task.stages(model, 2)
    except InputError as error:
        return str(error).partition("since ")[2].partition(". Use")[0] or str(error)
    packs = not task.pads
    task.backbone._is_examined = False
    with torch.no_grad():
        for stage in first, last:
            task.verify_stage(stage, lambda found: [found])
    assert packs != task.pads, f"as a pipeline stage it is not packed: {task.backbone.why_unpackable}"
    switch_off(model.train())
    batch = task.collate(list(task.dataset("train")), list(range(6)))
    hidden = first(None, batch)
    received = hidden.detach().requires_grad_()
    (split_loss := last(received.clone(), batch)).backward()
    hidden.backward(received.grad)
    split = [split_loss, *(torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())]
    with routing.recording():
        loss = task.loss(model, batch)
    whole = [loss, *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]
    torch.testing.assert_close(split, whole, rtol=1e-4, atol=1e-4)
    return ""


@torch.no_grad()
def cached_rows_in_stages(task):
    """How many rows two stages continue at once with caches of their own. They must give the whole model's texts."""
    model = task.model().eval()
    expected = task.generate(PROMPTS, NEW_TOKENS, lambda batch: task.next_tokens(model, batch).tolist())
    first, last = task.stages(model, 2)
    found = []
    for stage in first, last:
        task.try_cache(stage, lambda rows: found.append(rows) or found)
    rows = [task.corpus.prompt(text) for text in PROMPTS[: task.backbone.cached_rows]]
    caches = task.backbone.new_cache(), task.backbone.new_cache()
    for _ in range(NEW_TOKENS if rows else 0):
        tokens = last.next_tokens(first(None, caches[0].batch(rows)), caches[1].batch(rows))
        rows = [[*row, token] for row, token in zip(rows, tokens.tolist(), strict=True)]
    for text, row in zip(expected, rows, strict=False):
        assert task.corpus.continuation([], row[-NEW_TOKENS:]).startswith(text), "its stages write another text"
    return task.backbone.cached_rows


@torch.no_grad()
def greedy_texts(model, task, is_cached):
    ends = torch.tensor(model.generation_config.eos_token_id).view(-1).tolist()
    texts = []
    for prompt in map(task.corpus.prompt, PROMPTS):
        ids = torch.tensor([prompt])
        if is_cached:
            ids = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False)
        else:
            for _ in range(NEW_TOKENS):
                ids = torch.cat([ids, tiny.forward(model, ids).logits[:, -1:].argmax(-1)], 1)
        new = list(itertools.takewhile(lambda token: token not in ends, ids[0, len(prompt) :].tolist()))
        texts.append(task.corpus.continuation(prompt, new))
    return texts


@torch.no_grad()
def mean_loss(model, chats):
    """One conversation at a time, with the model's own attention."""
    total = 0
    for chat in chats:
        ids, trained = torch.tensor(chat.ids.tolist()), torch.tensor(chat.trained[1:])
        logits = tiny.forward(model, ids[None, :-1]).logits[0]
        total += F.cross_entropy(logits[trained].float(), ids[1:][trained], reduction="sum").item()
    return total / sum(int(chat.trained.sum()) for chat in chats)


def narrowed(settings):
    """With windows that are shorter than the conversations, and longer than the rows of gacc's trial."""
    windows = ("sliding_window", "sliding_window_size", "window_size", "attention_chunk_size")
    return {
        name: narrowed(value) if isinstance(value, dict) else 9 if name in windows and type(value) is int else value
        for name, value in settings.items()
    }


def unlearn_the_end(folder):
    """Gives [END] the rows of another token, so that LoRA trains them."""
    for path in folder.glob("model*.safetensors"):
        weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for name, tensor in weights.items():
            if tensor.dim() == 2 and len(tensor) >= len(WORDS) and any(word in name for word in TABLES):
                tensor[WORDS.index("[END]")] = tensor[WORDS.index("[MASK]")]
        save_file(weights, path, {"format": "pt"})


def examine(source, folder):
    import peft

    unlearn_the_end(source)
    edit_json(source / "config.json", **narrowed(json.loads((source / "config.json").read_text())))
    pairs = zip(reviews(6, 0), reviews(6, 1), strict=True)
    path = write_rows(folder / "a.jsonl", [{"prompt": a["text"], "completion": b["text"]} for a, b in pairs])
    (folder / "t.jinja").write_text(TEMPLATE)
    keys = ["recipe=sft", f"model.pretrained={source}", "model.dropout=0", "device=cpu", "ops.backend=torch"]
    keys += [f"data.path={path}", f"data.eval_path={path}", f"data.chat_template={folder / 't.jinja'}", "batch.size=6"]
    keys += ["data.seq_len=28", "train.steps=2", "optimizer.lr=0.01", "schedule=constant", "schedule.warmup_steps=0"]
    keys += ["lora.rank=2", f"eval.prompts={PROMPTS}", f"eval.max_new_tokens={NEW_TOKENS}", f"run.dir={folder / 'run'}"]
    done = gacc_here("train", *keys, f"data.cache_dir={folder / 'cache'}")
    if done.status:
        named = done.status == 2 and f"model.pretrained={source}" in done.err
        return "refused" if named else "FAILED", done.err.strip().replace(str(source), "DIR")[-500:]
    summary = " ".join(done.out.split())
    if (done := gacc_here("export", folder / "run", folder / "merged")).status:
        return "FAILED", done.err[-700:]
    done = gacc_here("export", folder / "run", folder / "adapter", "--adapter")
    refusal = done.err.partition("--adapter: ")[2].partition(" Leave the flag out")[0]
    if done.status and not refusal:
        return "FAILED", done.err[-700:]
    task = make_task(read_config(folder / "run/config.yaml"))
    chats, rows = task.dataset("eval"), metrics(folder / "run")
    unsplit = why_unsplit(task)
    why_padded = "" if "is one row" in summary else task.backbone.why_unpackable
    has_experts = bool(experts.modules(task.blank_model()))
    in_stages = 0 if unsplit else cached_rows_in_stages(make_task(read_config(folder / "run/config.yaml")))
    with torch.no_grad():
        task.try_cache(task.model().eval(), lambda rows: [rows])
    gets = "whole logits" not in summary, "token rows" in summary, has_experts
    note = Findings(why_padded, *gets, unsplit, refusal, task.backbone.cached_rows, in_stages)
    base, merged = (
        transformers.AutoModelForCausalLM.from_pretrained(x, dtype=torch.float32) for x in (source, folder / "merged")
    )
    switch_off(base.train())
    theirs = [mean_loss(base, chats), mean_loss(merged, chats)]
    if refusal:
        theirs.append(theirs[-1])
    else:
        peft.PeftModel.from_pretrained(base, folder / "adapter")  # It changes `base` itself.
        theirs.append(mean_loss(base.eval(), chats))
    ours = [rows[0]["loss"], rows[-1]["eval_loss"], rows[-1]["eval_loss"]]
    if not torch.allclose(torch.tensor(ours), torch.tensor(theirs), 1e-4, 1e-4):
        return "DIFFERS", f"{note}: gacc {ours}; the base, the merged model and the adapter {theirs}"
    asked = [f"--prompt={prompt}" for prompt in PROMPTS]
    if (done := gacc_here("generate", folder / "run", *asked, "--max-new-tokens", NEW_TOKENS, "--json")).status:
        return "FAILED", done.err[-700:]
    expected = greedy_texts(merged, task, is_cached=merged.config.model_type in WINDOW_ONLY_IN_CACHE)
    for lines in done.out, (folder / "run/samples.jsonl").read_text():
        if (texts := [json.loads(line)["text"] for line in lines.splitlines()]) != expected:
            return "DIFFERS", f"{note}: gacc writes {texts}, and the merged model {expected}"
    return "trains", note
