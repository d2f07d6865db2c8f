"""The least work that an update needs, by formula from the model's sizes and the samples' lengths.

FLOPs: no padding, and nothing twice. In the last block all but the keys and values are only for the predicted rows, as
is the head. There is no gradient for a frozen weight, nor for an input that nothing trained comes before.

Bytes: the operands and results of those products and of attention, each once in bf16, with projections of one input as
one product; weight gradients summed in fp32; and the norm and AdamW on this rank's share. All else counts as fused into
those for nothing, so no trainer reaches this bound.

Wire: a reduce-scatter of fp32 gradients and an all-gather of bf16 weights.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from benchmarks.work.ledger import Work
from benchmarks.work.models import RANKS, Model
from gacc.launcher.task import Batch

OPTIMIZER_BYTES = 4 + 30
"""For each parameter: the norm's pass, and AdamW's with a bf16 working weight."""
CLASSES = 2


def samples(model: Model, batch: Batch) -> list[tuple[int, Sequence[int]]]:
    """Each sample's length, and the places in it at which something is predicted."""
    if model.objective == "chat":
        places, spans = batch["positions"].tolist(), pairwise(accumulate(batch["lengths"], initial=0))
        return [(end - start, [at - start for at in places if start <= at < end]) for start, end in spans]
    rows, width = batch["tokens"].shape
    lengths = batch["mask"].sum(1).tolist() if "mask" in batch else [width] * rows
    return list(zip(lengths, batch["positions"].tolist() if "positions" in batch else map(range, lengths), strict=True))


def _block(model: Model) -> list[tuple[int, list[int]]]:
    """The inputs of each of a block's products, with the outputs of the layers that share them. Queries come first."""
    hidden, keys = model.hidden, model.hidden // model.heads * model.kv_heads
    ups = [model.ffn] * (2 if model.family == "llama" else 1)
    return [(hidden, [hidden, keys, keys]), (hidden, [hidden]), (hidden, ups), (model.ffn, [hidden])]


def _head(model: Model) -> list[tuple[int, list[int]]]:
    outputs = CLASSES if model.objective == "classify" else model.vocabulary
    return [(model.hidden, [model.hidden])] * (model.family == "bert") + [(model.hidden, [outputs])]


def trained_parameters(model: Model) -> int:
    hidden, layers = model.hidden, [(inputs, each) for inputs, outputs in _block(model) for each in outputs]
    if model.lora:
        return model.layers * model.lora * sum(inputs + outputs for inputs, outputs in layers)
    if model.family == "llama":
        return model.layers * (sum(i * o for i, o in layers) + 2 * hidden) + (model.vocabulary + 1) * hidden
    body = model.layers * (sum((i + 1) * o for i, o in layers) + 4 * hidden) + (model.vocabulary + 2) * hidden
    if model.family == "gpt2":
        return body + model.length * hidden
    head = (hidden + 1) * CLASSES if model.objective == "classify" else 2 * hidden + model.vocabulary
    return body + (max(model.length, 512) + 2 + hidden + 1) * hidden + head


def _product(inputs: int, layers: list[tuple[int, int]], rank: int | None, grad_x: bool, adds: bool) -> Work:
    """Linear layers on one input, each as its rows and outputs. With a `rank` they are frozen, and 0 adapts none."""
    passes, trains = 1 + grad_x, rank != 0
    weights = sum(inputs * outputs for _, outputs in layers)
    activations = inputs * max(rows for rows, _ in layers) + sum(rows * outputs for rows, outputs in layers)
    flops = sum(2 * rows * inputs * outputs for rows, outputs in layers) * (passes + (rank is None))
    flops += sum(2 * rows * (rank or 0) * (inputs * (passes + 1) + 3 * outputs) for rows, outputs in layers)
    gradients = weights if rank is None else sum(rank * (inputs + outputs) for _, outputs in layers)
    return Work(flops, 2 * passes * (weights + activations) + trains * 2 * activations + 4 * (1 + adds) * gradients)


def _micro_batch(model: Model, batch: Batch, adds: bool) -> Work:
    own, work = samples(model, batch), Work()
    tokens, predicted = sum(length for length, _ in own), sum(len(places) for _, places in own)
    (hidden, (_, keys, _)), *rest = _block(model)
    for layer in range(model.layers):
        is_last = layer == model.layers - 1
        rows, grad_x = predicted if is_last else tokens, layer > 0 or not model.lora
        work += _product(hidden, [(rows, hidden), (tokens, keys), (tokens, keys)], model.lora, grad_x, adds)
        queries = [(length, places if is_last else range(length)) for length, places in own]
        pairs = sum(n * len(places) if model.family == "bert" else sum(places) + len(places) for n, places in queries)
        work += Work(12 * pairs * hidden, 2 * 6 * (rows * hidden + tokens * keys))
        for inputs, outputs in rest:
            work += _product(inputs, [(rows, each) for each in outputs], model.lora, True, adds)
    for inputs, (outputs,) in _head(model):
        work += _product(inputs, [(predicted, outputs)], model.lora and 0, True, adds)
    return work


def of(model: Model, batches: Sequence[Batch]) -> Work:
    count = trained_parameters(model)
    update = Work(bytes=OPTIMIZER_BYTES * count // RANKS, syncs=1, wire=(4 + 2) * count * (RANKS - 1) / RANKS)
    return sum((_micro_batch(model, batch, index > 0) for index, batch in enumerate(batches)), update)
