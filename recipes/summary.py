"""A `TextTask`'s lines in the summary of a run, and in `gacc plan`."""

import contextlib

from gacc.launcher.errors import InputError
from gacc.recipes.backbones.spec import ModelSpec
from gacc.recipes.objectives.objective import Context, Objective


def of_run(objective: Objective, context: Context, spec: ModelSpec) -> dict[str, str]:
    backbone = context.backbone
    lines = {"task": backbone.title(spec)}
    if backbone.source is not None:
        lines["pretrained"] = backbone.source.name
        if backbone.keys.init == "random":
            lines["pretrained"] += ", only its shape and tokenizer"
        if backbone.source.quantisation is not None:
            lines["pretrained"] += f", dequantised from {backbone.source.quantisation.method}"
    lines |= context.corpus.describe() | backbone.describe(spec) | _packing(objective, context)
    return lines | objective.summary_lines(context)


def of_plan(objective: Objective, context: Context, read_data: bool) -> tuple[dict[str, str], list[str]]:
    """The lines and notes for `gacc plan`."""
    corpus = context.corpus
    if objective.ragged and read_data:
        return corpus.describe() | _packing(objective, context), []
    if objective.ragged:
        note = "Each conversation counts as data.seq_len tokens. --read-data shows and measures them."
        return _packing(objective, context), [note]
    if read_data:
        return {name: line for name, line in corpus.describe().items() if name.endswith(("read", "left out"))}, []
    return {}, _notes_on_unread_text(context)


def _notes_on_unread_text(context: Context) -> list[str]:
    data = context.corpus.data
    notes = ["--read-data shows each source's tokens and epochs."] if data.mix else []
    if data.tokenizer or context.backbone.source:
        return notes
    if not (data.path or data.mix or data.vocab_size):
        # The demo text is small, so its tokenizer is trained at once. An objective may have no use for that text.
        with contextlib.suppress(InputError):
            context.corpus.dataset("train")
            return []
    return [*notes, "A tokenizer that is yet to be trained counts at its largest size. --read-data trains it."]


def _packing(objective: Objective, context: Context) -> dict[str, str]:
    if not objective.ragged:
        return {}
    if not objective.pads(context):
        return {"packing": "a micro-batch is one row, in which no conversation sees another"}
    reason = "data.packing=false"
    if context.corpus.data.packing:
        reason = f"this model cannot keep them apart: {context.backbone.why_unpackable}"
    return {"packing": f"off, so conversations are padded, since {reason}"}
