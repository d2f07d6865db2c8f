"""Every causal, masked and classifier type of `transformers`, built tiny, through `gacc train` and `gacc export`.

    python -m tests.sweep [TYPE ...] [--style causal] [--jobs 2] [--page docs/families.md]

Each must start from the tensors of `from_pretrained`, train to the losses of a plain loop over `transformers`, one row
at a time, and export, under the source's names and keys, what gives the score that gacc reported; or it must be refused
by name. The status is 1 if any does neither.
The style `chat` takes each causal type through `+recipe=sft` with LoRA, beside `peft`. `--page` writes its table.
"""

import argparse
import collections
import contextlib
import json
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto

from gacc.launcher.assembly.instantiate import make_task
from gacc.launcher.check.dropout import switch_off
from gacc.launcher.config.load import flatten
from gacc.launcher.data import order
from gacc.launcher.model import meta
from gacc.launcher.model.first_weights import FirstWeights
from gacc.recipes.backbones.hf import towers
from tests import chat_sweep, families_page
from tests.cli import gacc_here, metrics, read_config
from tests.recipes import tiny
from tests.recipes.samples import reviews, write_rows

STYLES = {
    "causal": ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": ("AutoModelForMaskedLM", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "classifier": ("AutoModelForSequenceClassification", modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES),
    "chat": ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
}
SOUND = ("trains", "refused", "not built")
NOTES = {"built whole": "builds the whole model", "chunked loss": "in chunks of logits", "packed": "is one row"}
"""What is counted among the language models that train, and the words of a run's plan that tell it."""
DROPOUT = ("one curve with dropout", "dropout that is named", "other draws", "a rate that is refused")
RATE, BATCH, LENGTH = 0.05, 4, 16


def cases():
    return [(style, kind) for style, (_, kinds) in STYLES.items() for kind in kinds]


def row_loss(model, batch, row):
    """The summed loss of one row, with no padding."""
    tokens = batch["tokens"][[row]]
    if "mask" in batch:
        tokens = tokens[:, : batch["mask"][row].sum()]
        return F.cross_entropy(
            tiny.forward(model, tokens, attention_mask=torch.ones_like(tokens)).logits, batch["labels"][[row]]
        )
    logits = tiny.forward(model, tokens).logits[0]
    logits = logits[batch["predict_indices"][row]] if "predict_indices" in batch else logits
    return F.cross_entropy(logits.float(), batch["labels"][row], reduction="sum")


def mean_loss(model, task, split, start, count):
    rows = task.dataset(split)
    indices, seeds = order.draw(0, len(rows), False, start, count or len(rows))
    batch = task.collate([rows[index] for index in indices], seeds)
    return sum(row_loss(model, batch, row) for row in range(len(indices))) / task.count(batch)


def plain_losses(model, task):
    """Of two updates of SGD, and then on the held-out rows."""
    switch_off(model.train())
    losses = []
    for step in range(2):
        losses.append(loss := mean_loss(model, task, "train", step * BATCH, BATCH))
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        torch.optim.SGD(model.parameters(), RATE).step()
    with torch.no_grad():
        return [loss.item() for loss in (*losses, mean_loss(model.eval(), task, "eval", 0, None))]


def tensors_of(model):
    return dict([*model.named_parameters(), *model.named_buffers()])


def text_tensors_of(model):
    return {name: tensor for name, tensor in tensors_of(model).items() if not towers.is_in_one(name)}


def unequal(ours, theirs):
    """The names whose tensors are not the same, bit for bit."""
    return sorted(
        name
        for name in ours.keys() | theirs.keys()
        if name not in ours.keys() & theirs.keys()
        or ours[name].dtype != theirs[name].dtype
        or not torch.equal(ours[name], theirs[name])
    )


def filled_by_slices(task):
    """The task's model as a run builds it, with each parameter filled in two slices."""
    with meta.deferring():
        model = task.model()
    source = FirstWeights(task.initialise, model, torch.initial_seed())
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            values, cut = torch.empty(parameter.numel(), dtype=parameter.dtype), parameter.numel() // 3
            source.fill(name, cut, values[cut:])
            source.fill(name, 0, values[:cut])
            meta.replace_data(parameter, values.view(parameter.shape))
    return model


def keys_of(folder):
    return set(flatten(json.loads((folder / "config.json").read_text())))


def error_of(done, source):
    return done.err.partition("gacc: error: ")[2].strip().replace(str(source), "DIR")[-700:]


def dropout_verdict(keys, folder):
    """Whether the curve with dropout is the same for whole batches and for single rows."""
    curves, is_named = [], False
    for size in BATCH, 1:
        more = ["model.dropout=0.1", f"accumulation.micro_batch={size}", f"run.dir={(run := folder / f'by-{size}')}"]
        done = gacc_here("train", *keys, *more)
        if done.status == 2 and "dropout" in done.err.partition("gacc: error: ")[2]:
            return DROPOUT[3]
        assert done.status == 0, done.err
        is_named |= "cannot be keyed" in " ".join((done.out + done.err).split())
        curves.append(torch.tensor([(row["loss"], row["grad_norm"]) for row in metrics(run) if "loss" in row]))
    return DROPOUT[1 if is_named else 0 if torch.allclose(*curves, 1e-4, 0) else 2]


def examine(style, kind, folder):
    """The verdict, and what goes with it."""
    auto, source, run = getattr(transformers, STYLES[style][0]), folder / "model", folder / "run"
    try:
        tiny.write(source, kind, auto, "causal" if style == "chat" else style)
    except Exception as error:
        return "not built", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    if style == "chat":
        return chat_sweep.examine(source, folder)
    keys = [f"recipe={'classify' if style == 'classifier' else 'hf'}", f"model.pretrained={source}", "model.dropout=0"]
    keys += [f"data.path={write_rows(folder / 'a.jsonl', reviews(48, 0))}", "data.shuffle=false", "device=cpu"]
    keys += [f"data.eval_path={write_rows(folder / 'b.jsonl', reviews(6, 1))}", "ops.backend=torch", "train.steps=2"]
    keys += ["optimizer=sgd", f"optimizer.lr={RATE}", "schedule=constant", f"batch.size={BATCH}"]
    keys += ["accumulation.micro_batch=3", f"data.cache_dir={folder / 'cache'}"]
    done = gacc_here("train", *keys, f"data.seq_len={LENGTH}", f"run.dir={run}")
    if done.status:
        named = done.status == 2 and f"model.pretrained={source}" in done.err and not run.exists()
        return "refused" if named else "FAILED", error_of(done, source)

    reported = [row.get("loss", row.get("eval_loss")) for row in metrics(run)]
    task = make_task(read_config(run / "config.yaml"))
    theirs = auto.from_pretrained(source, dtype=torch.float32)
    is_sliced = meta.defers(task) and not task.backbone.is_native
    if is_sliced and (names := unequal(tensors_of(filled_by_slices(task)), text_tensors_of(theirs))):
        return "DIFFERS", f"its first {', '.join(names[:5])}"
    expected = plain_losses(theirs, task)
    notes = [note for note, words in NOTES.items() if style != "classifier" and words in " ".join(done.out.split())]
    if (done := gacc_here("export", run, folder / "out")).status:
        return "FAILED", done.err
    if odd := load_file(source / "model.safetensors").keys() ^ load_file(folder / "out/model.safetensors").keys():
        return "DIFFERS", f"only one of the source and the export has {min(odd)}"
    if odd := keys_of(source) - keys_of(folder / "out"):
        return "DIFFERS", f"the export's config.json lacks {min(odd)}"
    exported, report = auto.from_pretrained(folder / "out", output_loading_info=True)
    with torch.no_grad():
        again = mean_loss(exported, task, "eval", 0, None).item()
    if any(report.values()) or not torch.allclose(
        torch.tensor([*reported, reported[-1]]), torch.tensor([*expected, again]), 1e-4, 1e-4
    ):
        return "DIFFERS", f"gacc {reported}, transformers {expected}, the export {again}, {report}"

    notes.append(dropout_verdict([*keys, f"data.seq_len={LENGTH}"], folder))

    # With as many tokens as the config has positions, which some models cannot take.
    write_rows(folder / "a.jsonl", [row | {"text": " ".join([row["text"]] * 20)} for row in reviews(8, 0)])
    more = [f"data.eval_path={folder / 'a.jsonl'}", f"data.seq_len={tiny.POSITIONS}", "model.dropout=0.1"]
    done = gacc_here("train", *keys, *more, "train.steps=1", f"run.dir={folder / 'long'}")
    if done.status not in (0, 2):
        return "FAILED", done.err[-700:]
    return "trains", "; ".join(notes + [f"but not at its limit: {error_of(done, source)}"] * bool(done.status))


def _in_a_child(style, kind, pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
    signal.alarm(180)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        try:
            pipe.send(examine(style, kind, Path(folder)))
        except Exception:
            pipe.send(("FAILED", traceback.format_exc()[-700:]))


def isolated(context, case):
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_in_a_child, args=(*case, theirs))
    process.start()
    theirs.close()
    verdict = "FAILED", "its process died or took too long"
    with contextlib.suppress(EOFError):
        verdict = ours.recv()
    process.join()
    print(*case, *verdict, sep="\t", flush=True)
    return verdict


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__.partition("\n")[0])
    parser.add_argument("types", nargs="*", metavar="TYPE")
    parser.add_argument("--style", choices=STYLES)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--page", type=Path, metavar="FILE", help="write the page of model families there")
    args = parser.parse_args()
    if args.page and (args.types or args.style not in (None, "chat")):
        parser.error("--page needs every type of the style chat")
    chosen = [
        (style, kind) for style, kind in cases() if args.style in (None, style) and kind in (args.types or [kind])
    ]
    context = multiprocessing.get_context("forkserver")
    modules = ["gacc.launcher.training.run", "gacc.launcher.commands.train", "gacc.recipes.classify", "peft"]
    context.set_forkserver_preload(
        [*modules, "transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto"]
    )
    with ThreadPoolExecutor(args.jobs) as pool:
        results = list(pool.map(lambda case: isolated(context, case), chosen))
    verdicts = collections.Counter(verdict for verdict, _ in results)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{count} {name}" for name, count in verdicts.items()))
    notes = [str(detail).split("; ") for _, detail in results]
    counted = (*NOTES, "grouped experts", "pipeline", "cache", *DROPOUT)
    print(", ".join(f"{sum(note in own for own in notes)} {note}" for note in counted))
    if not verdicts or verdicts.keys() - SOUND:
        return 1
    if args.page:
        of_chats = {kind: result for (style, kind), result in zip(chosen, results, strict=True) if style == "chat"}
        args.page.write_text(families_page.page(of_chats))
    return 0


if __name__ == "__main__":
    sys.exit(main())
