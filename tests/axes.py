"""Each `parallel` axis alone, each pair with a pipeline and stage 3, and three axes, beside one plain process.

    python -m tests.axes

Losses, gradient norms, scores and exported weights must agree to 1e-4. The status is 1 if any does not. The plain
process is `transformers`, with `peft` for LoRA. It cannot draw gacc's dropout masks, so with dropout it is one rank.
"""

import itertools
import math
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from gacc.launcher.assembly.instantiate import make_task
from tests import families, preload
from tests.launcher.checkpoint.runs import go_each, rows
from tests.parallel_sweep import be_quiet
from tests.ranks import configure
from tests.recipes.sft import jobs
from tests.reference import Formulas, clipped

TOLERANCE = 1e-4
BALANCING = 0.5
MODELS = {
    "llama": ("qwen3", {"num_attention_heads": 8, "num_key_value_heads": 4}),
    "mixture": ("qwen3_moe", {"output_router_logits": True, "router_aux_loss_coef": BALANCING, "attention_bias": True}),
}
"""The first runs as gacc's own Llama, with a window, biases and a tied head."""
AXES = {
    "context": {"parallel.context": 2},
    "tensor": {"parallel.tensor": 2},
    "expert": {"parallel.expert": 2},
    "pipeline": {"pipeline.stages": 2, "accumulation.steps": 2},
    "stage 3": {"sharding.stage": 3},
    "context of 4": {"parallel.context": 4},
    "tensor of 4": {"parallel.tensor": 4},
    "expert of 4": {"parallel.expert": 4},
}
VARIANTS = {
    "AdamW": {"optimizer": "adamw", "optimizer.eps": 1e-6},
    "LAMB": {"optimizer": "lamb", "accumulation.steps": 3, "scaler": "dynamic", "scaler.growth_interval": 1},
    "Muon": {"optimizer": "muon", "optimizer.eps": 1e-6, "ema.decay": 0.5},
    "LoRA": {"optimizer": "adamw", "optimizer.eps": 1e-6, **jobs.LORA},
    "dropout": {"optimizer": "adamw", "optimizer.eps": 1e-6, **jobs.LORA, "lora.dropout": 0.2},
}


def write(folder, model):
    kind, settings = MODELS[model]
    return jobs.write(folder, kind, **settings)


def keys_of(source, variant="AdamW", layout=()):
    keys = {key: value for key, value in jobs.keys_of(source).items() if not key.startswith(("optimizer", "eval."))}
    keys |= {"optimizer.lr": 2e-3, "clip.max_norm": 1.0} | VARIANTS[variant]
    if variant == "dropout":
        keys["task.model"] = keys["task.model"] | {"dropout": 0.2}
    for axis in layout:
        keys = AXES[axis] | keys
    return keys


def ranks_of(layout):
    return math.prod(4 if axis.endswith("4") else 2 for axis in layout)


def _mean_loss(model, chats, with_balancing):
    """All the conversations in one padded batch, as the balancing loss of `transformers` needs them."""
    lengths = [int(chat.trained.nonzero()[0][-1]) for chat in chats]
    ids = torch.zeros(len(chats), max(lengths) + 1, dtype=torch.int64)
    labels = torch.full_like(ids, -100)
    for row, (chat, length) in enumerate(zip(chats, lengths, strict=True)):
        ids[row, : length + 1] = torch.tensor(chat.ids[: length + 1].tolist())
        labels[row, : length + 1] = ids[row, : length + 1].where(torch.tensor(chat.trained[: length + 1]), -100)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    output = model(input_ids=ids[:, :-1], attention_mask=mask, use_cache=False)
    loss = F.cross_entropy(output.logits.flatten(0, 1), labels[:, 1:].flatten())
    balancing = getattr(output, "aux_loss", None)
    return loss + BALANCING * balancing if with_balancing and balancing is not None else loss


def _muon_step(formulas, name, gradient, lr):
    weights, momentum = formulas.p[name], formulas.m[name]
    x = gradient.lerp(momentum.lerp_(gradient, 0.05), 0.95)
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    weights -= lr * (formulas.options.weight_decay * weights + 0.2 * math.sqrt(max(x.shape[-2:])) * x)


def plain(source, keys, first_adapter=None):
    import peft

    config = configure(keys)
    task = make_task(config)
    samples, held_out = task.dataset("train"), task.dataset("eval")
    model = families.load(source)
    if first_adapter:
        model = peft.PeftModel.from_pretrained(model, first_adapter, is_trainable=True)
    parameters = {name: p for name, p in model.train().named_parameters() if p.requires_grad}
    formulas = Formulas(config, parameters)
    figures = []
    for step in range(jobs.STEPS):
        model.zero_grad()
        loss = _mean_loss(model, [samples[step * jobs.SIZE + index] for index in range(jobs.SIZE)], True)
        loss.backward()
        norm, gradients = clipped({name: p.grad.double() for name, p in parameters.items()}, config.clip.max_norm)
        for name in list(gradients) if keys["optimizer"] == "muon" else ():
            if ".layers." in name and gradients[name].dim() > 1:
                _muon_step(formulas, name, gradients.pop(name), config.optimizer.lr)
        formulas.step(gradients, config.optimizer.lr)
        for name, parameter in parameters.items():
            parameter.data.copy_(formulas.p[name])
        figures += [loss.item(), norm]
    with torch.no_grad():
        figures.append(_mean_loss(model.eval(), [held_out[index] for index in range(len(held_out))], False).item())
    return SimpleNamespace(figures=figures, weights=(model.merge_and_unload() if first_adapter else model).state_dict())


def result_of(run):
    figures = [row[name] for row in rows(run) for name in ("loss", "grad_norm", "eval_loss") if name in row]
    return SimpleNamespace(figures=figures, weights=families.load(families.export(run, "merged")).state_dict())


def gap(found, wanted):
    gaps = [abs(ours - theirs) for ours, theirs in zip(found.figures, wanted.figures, strict=True)]
    return max(*gaps, *((found.weights[name] - values).abs().max().item() for name, values in wanted.weights.items()))


def finish(ranks, runs):
    for (run, _), outcome in zip(runs, go_each(ranks, runs, be_quiet) if runs else [], strict=True):
        assert not isinstance(outcome, Exception), (run.name, outcome)


def compare(folder, cases):
    """For each case, which is a model, a variant and a layout, its widest gap. Runs on equal ranks share processes."""
    sources = {model: write(folder / model, model) for model in dict.fromkeys(model for model, *_ in cases)}
    runs = {case: (folder / f"run-{index}", keys_of(sources[case[0]], *case[1:])) for index, case in enumerate(cases)}
    for ranks in sorted({ranks_of(layout) for *_, layout in cases}):
        finish(ranks, [run for case, run in runs.items() if ranks_of(case[2]) == ranks])

    pairs = dict.fromkeys(case[:2] for case in cases)
    alone = {pair: folder / "-".join(pair) for pair in pairs if pair[1] in ("LoRA", "dropout")}
    at_rest = {"LoRA": {"optimizer.lr": 0.0, "train.steps": 1}, "dropout": {}}
    finish(1, [(run, keys_of(sources[model], variant) | at_rest[variant]) for (model, variant), run in alone.items()])
    for model, variant in pairs:
        if variant == "dropout":
            pairs[model, variant] = result_of(alone[model, variant])
        else:
            first = families.export(alone[model, variant], "adapter", "--adapter") if variant == "LoRA" else None
            pairs[model, variant] = plain(sources[model], keys_of(sources[model], variant), first)
    return {case: gap(result_of(run), pairs[case[:2]]) for case, (run, _) in runs.items()}


def all_cases():
    layouts = [(axis,) for axis in AXES if axis not in ("pipeline", "stage 3")]
    layouts += itertools.combinations(list(AXES)[:5], 2)
    cases = list(itertools.product(MODELS, VARIANTS, layouts))
    cases += [("mixture", variant, ("context", "tensor", "expert")) for variant in VARIANTS]
    cases += [
        ("llama", "Muon", ("context", "tensor", "stage 3")),
        ("mixture", "LAMB", ("tensor", "expert", "pipeline")),
    ]
    lacking = {"llama": {"expert", "expert of 4"}, "mixture": {"tensor of 4"}}
    return [case for case in cases if lacking[case[0]].isdisjoint(case[2])]


def main():
    families.transformers.logging.set_verbosity_error()
    families.transformers.logging.disable_progress_bar()
    preload.start_server()
    with tempfile.TemporaryDirectory() as folder:
        gaps = compare(Path(folder), all_cases())
    for (model, variant, layout), found in gaps.items():
        print(model, variant, " and ".join(layout), f"{found:.0e}", sep="\t")
    print(f"{len(gaps)} runs; the widest gap is {max(gaps.values()):.1e}")
    return int(not all(found <= TOLERANCE for found in gaps.values()))


if __name__ == "__main__":
    sys.exit(main())
