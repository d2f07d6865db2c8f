"""Tiny models of today's families on two ranks, beside `transformers` and `peft` on one conversation at a time.

    python -m tests.families [TYPE ...]

Each trains packed and with the chunked loss, whole and with LoRA, on each layout. Its losses, its score and its exports
must agree to 1e-4. The status is 1 if any does not.
"""

import functools
import itertools
import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers

from tests.cli import gacc_here, metrics
from tests.launcher.checkpoint.runs import go_each
from tests.recipes import tiny
from tests.recipes.data.chat.styles import TEMPLATES, conversations, write_tokenizer
from tests.recipes.hub_models import own_class
from tests.recipes.samples import write_rows
from tests.recipes.sft import jobs

_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 4}
_DELTA |= {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
}
FAMILIES = {
    "qwen3_moe": {},
    "mixtral": {},
    "deepseek_v3": {"v_head_dim": 8},
    "gpt_oss": _WINDOWS,
    "gemma2": _WINDOWS | {"attn_logit_softcapping": 0.3, "final_logit_softcapping": 2.0},
    "gemma3": _WINDOWS,
    "gemma4": _WINDOWS | {"final_logit_softcapping": 2.0, "attention_k_eq_v": True, "enable_moe_block": True}
    | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    "qwen3_5": _DELTA,
    "qwen3_5_moe": _DELTA,
}  # fmt: skip
"""The settings of each text model, beyond those of `tiny`."""
LAYOUTS = {
    "stage 0": {"sharding.stage": 0},
    "stage 3": {"sharding.stage": 3, "accumulation.micro_tokens": 90},
    "recomputed": {"activation_checkpointing": True},
    "pipeline": {"pipeline.stages": 2, "accumulation.steps": 2},
}
METHODS = {"whole": {}, "LoRA": jobs.LORA}
TOLERANCE = 1e-4


def write(folder, kind, **more):
    """A model as the hub has it: with its vision tower, if the type has one."""
    size = write_tokenizer(folder, TEMPLATES["chatml"])
    write_tokenizer(folder / "words", TEMPLATES["chatml"])
    settings = tiny.config_of(kind, "causal").to_dict()
    text = settings.get("text_config", settings)
    text |= {name: size for name in ("vocab_size", "vocab_size_per_layer_input") if name in text}
    text |= {"max_position_embeddings": 256, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    text |= FAMILIES.get(kind, {}) | more
    config = transformers.CONFIG_MAPPING[kind].from_dict(settings)
    auto = transformers.AutoModelForCausalLM if text is settings else transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():  # Fresh attention is nearly uniform, which would hide mistakes.
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    write_rows(folder / "train.jsonl", conversations(jobs.STEPS * jobs.SIZE + 2))
    write_rows(folder / "eval.jsonl", conversations(4, seed=1))
    return folder


def load(folder):
    """With the library's plainest code. Its `sdpa` would leave out a cap on the scores."""
    return own_class(folder).from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@torch.no_grad()
def score(model, source):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    return jobs.their_loss(model.eval(), tokenizer, rows_of(source / "eval.jsonl")).item()


def export(run, name, *flags):
    done = gacc_here("export", run, run / name, *flags)
    assert done.status == 0, done.err
    return run / name


def reference(source, first_adapter=None):
    """A plain run. With LoRA it starts from the adapter of a run whose learning rate was 0."""
    import peft

    model = load(source)
    if first_adapter:
        model = peft.PeftModel.from_pretrained(model, first_adapter, is_trainable=True)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    rows = rows_of(source / "train.jsonl")
    optimizer = torch.optim.SGD([p for p in model.train().parameters() if p.requires_grad], jobs.LR, jobs.MOMENTUM)
    losses = []
    for step in range(jobs.STEPS):
        optimizer.zero_grad()
        loss = jobs.their_loss(model, tokenizer, rows[step * jobs.SIZE : (step + 1) * jobs.SIZE])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    losses.append(score(model, source))
    merged = model.merge_and_unload() if first_adapter else model
    return SimpleNamespace(losses=losses, weights=merged.state_dict())


def gaps(run, source, wanted, has_adapter):
    """How far a run's losses and exports are from the reference's."""
    import peft

    losses = [row.get("loss", row.get("eval_loss")) for row in metrics(run)]
    exported = load(export(run, "merged"))
    weights = exported.state_dict()
    found = {
        "losses": max(abs(ours - theirs) for ours, theirs in zip(losses, wanted.losses, strict=True)),
        "weights": max((weights[name] - values).abs().max().item() for name, values in wanted.weights.items()),
        "export": abs(score(exported, source) - wanted.losses[-1]),
    }
    if has_adapter:
        adapted = peft.PeftModel.from_pretrained(load(source), export(run, "adapter", "--adapter"))
        found["adapter"] = abs(score(adapted, source) - wanted.losses[-1])
    return found


def _print_to(path, world):
    if world.rank == 0:
        sys.stdout = path.open("w", buffering=1)


def compare(folder, cases):
    """For each case, which is a type, a method and a layout, its gaps. All the runs share two processes."""
    sources = {kind: write(folder / kind, kind) for kind in dict.fromkeys(kind for kind, *_ in cases)}
    keys = {
        kind: jobs.keys_of(source) | {"eval.prompts": [], "eval.max_new_tokens": 64} for kind, source in sources.items()
    }
    runs = [(folder / "-".join(case), keys[case[0]] | METHODS[case[1]] | LAYOUTS[case[2]]) for case in cases]
    at_rest = jobs.LORA | {"optimizer.lr": 0.0, "train.steps": 1}
    with_lora = dict.fromkeys(kind for kind, method, _ in cases if method == "LoRA")
    starts = [(folder / f"{kind}-start", keys[kind] | at_rest) for kind in with_lora]
    outcomes = go_each(2, runs + starts, functools.partial(_print_to, folder / "printed"))
    for (run, _), outcome in zip(runs + starts, outcomes, strict=True):
        assert not isinstance(outcome, Exception), (run.name, outcome)
    printed = (folder / "printed").read_text()
    assert printed.count("is one row") == printed.count("in chunks of logits") == len(outcomes), printed

    wanted = {}
    for (kind, method, layout), (run, _) in zip(cases, runs, strict=True):
        if (kind, method) not in wanted:
            first = export(folder / f"{kind}-start", "adapter", "--adapter") if method == "LoRA" else None
            wanted[kind, method] = reference(sources[kind], first)
        yield (kind, method, layout), gaps(run, sources[kind], wanted[kind, method], method == "LoRA")


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    cases = list(itertools.product(sys.argv[1:] or FAMILIES, METHODS, LAYOUTS))
    widest = 0.0
    with tempfile.TemporaryDirectory() as folder:
        for case, found in compare(Path(folder), cases):
            print(*case, *(f"{name} {gap:.0e}" for name, gap in found.items()), sep="\t", flush=True)
            widest = max(widest, *found.values())
    print(f"{len(cases)} runs; the widest gap is {widest:.1e}")
    return int(not widest <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
