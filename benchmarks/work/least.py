"""The least work that an update needs, by formula from the model's sizes and the samples' lengths.

FLOPs: there is no padding and no recomputing. The head runs only on the predicted rows, and so does the last block,
except for its keys and values. A frozen weight gets no gradient, nor does an input with no trained weight before it.
A token goes through the router and its own experts only.

Bytes: the operands and results of those matrix products and of attention, each moved once in bf16, with the projections
of one input as one product; weight gradients summed in fp32; and the norm and AdamW on this rank's share. Every other
op counts as fused into those at no cost, so no trainer reaches this bound.

Wire: a reduce-scatter of fp32 gradients and an all-gather of bf16 weights.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from benchmarks.work.ledger import Work
from benchmarks.work.models import RANKS, Model
from gacc.launcher.task import Batch

OPTIMIZER_BYTES = 4 + 30
"""For each parameter: the norm's pass, and AdamW's with a bf16 working weight."""
CLASSES = 2


class Sample(NamedTuple):
    length: int
    predicted: Sequence[int]
    """The places in it at which something is predicted."""


class Product(NamedTuple):
    """Linear layers that share one input."""

    inputs: int
    outputs: list[int]
    is_of_experts: bool = False
    """Whether each expert has these layers."""


class Layer(NamedTuple):
    """One linear layer of a product, and the rows on which it runs."""

    rows: int
    outputs: int


def _packed_samples(batch: Batch) -> list[Sample]:
    places = batch["predict_indices"].tolist()
    found = []
    for start, end in pairwise(accumulate(batch["lengths"], initial=0)):
        predicted = [place - start for place in places if start <= place < end]
        found.append(Sample(end - start, predicted))
    return found


def samples(model: Model, batch: Batch) -> list[Sample]:
    if model.objective == "chat":
        return _packed_samples(batch)
    rows, width = batch["tokens"].shape
    lengths = batch["mask"].sum(1).tolist() if "mask" in batch else [width] * rows
    if "predict_indices" not in batch:
        return [Sample(length, range(length)) for length in lengths]
    return [Sample(length, places) for length, places in zip(lengths, batch["predict_indices"].tolist(), strict=True)]


def _query_width(model: Model) -> int:
    return model.heads * model.head_dim if model.head_dim else model.hidden


def _key_width(model: Model) -> int:
    return _query_width(model) // model.heads * model.kv_heads


def _after_attention(model: Model) -> list[Product]:
    """A block's products, other than the one that makes its queries, keys and values."""
    attention_out = Product(_query_width(model), [model.hidden])
    if model.experts:
        router = Product(model.hidden, [model.experts])
        gate_up = Product(model.hidden, [2 * model.ffn], is_of_experts=True)
        return [attention_out, router, gate_up, Product(model.ffn, [model.hidden], is_of_experts=True)]
    ups = [model.ffn, model.ffn] if model.family == "llama" else [model.ffn]
    return [attention_out, Product(model.hidden, ups), Product(model.ffn, [model.hidden])]


def _block_matrices(model: Model) -> list[tuple[int, int]]:
    """The inputs and outputs of each linear layer in a block."""
    keys = _key_width(model)
    matrices = []
    for product in (Product(model.hidden, [_query_width(model), keys, keys]), *_after_attention(model)):
        copies = model.experts if product.is_of_experts else 1
        matrices += [(product.inputs, outputs) for outputs in product.outputs] * copies
    return matrices


def _head_widths(model: Model) -> list[int]:
    """The outputs of each linear layer after the last block."""
    outputs = CLASSES if model.objective == "classify" else model.vocabulary
    if model.family == "bert":
        return [model.hidden, outputs]
    return [outputs]


def trained_parameters(model: Model) -> int:
    hidden = model.hidden
    matrices = _block_matrices(model)
    if model.lora:
        return model.layers * model.lora * sum(inputs + outputs for inputs, outputs in matrices)
    weights = sum(inputs * outputs for inputs, outputs in matrices)
    embedding = model.vocabulary * hidden
    if model.family == "qwen3_moe":
        norms = 2 * hidden + 2 * _query_width(model) // model.heads
        return 2 * embedding + model.layers * (weights + norms) + hidden
    if model.family == "llama":
        rms_norm = hidden
        return embedding + model.layers * (weights + 2 * rms_norm) + rms_norm

    biases = sum(outputs for _, outputs in matrices)
    layer_norm = 2 * hidden
    body = embedding + model.layers * (weights + biases + 2 * layer_norm) + layer_norm
    if model.family == "gpt2":
        return body + model.length * hidden
    positions_and_segments = (max(model.length, 512) + 2) * hidden
    dense = (hidden + 1) * hidden
    head = (hidden + 1) * CLASSES if model.objective == "classify" else layer_norm + model.vocabulary
    return body + positions_and_segments + dense + head


def _product(inputs: int, layers: list[Layer], lora_rank: int | None, input_grad: bool, accumulates: bool) -> Work:
    """With a `lora_rank` the layers are frozen, and with a rank of 0 they have no adapters either."""
    passes = 2 if input_grad else 1
    weights = sum(inputs * layer.outputs for layer in layers)
    activations = inputs * max(layer.rows for layer in layers) + sum(layer.rows * layer.outputs for layer in layers)
    flops_of_a_pass = sum(2 * layer.rows * inputs * layer.outputs for layer in layers)
    work = Work(passes * flops_of_a_pass, 2 * passes * (weights + activations))
    if lora_rank == 0:
        return work

    if lora_rank is None:
        trained = weights
        flops = flops_of_a_pass
    else:
        trained = sum(lora_rank * (inputs + layer.outputs) for layer in layers)
        flops = sum(2 * layer.rows * lora_rank * (inputs * (passes + 1) + 3 * layer.outputs) for layer in layers)
    gradient_bytes = 8 if accumulates else 4
    return work + Work(flops, 2 * activations + gradient_bytes * trained)


def _experts_product(model: Model, product: Product, tokens: int, accumulates: bool) -> Work:
    """For experts that train whole. The input is gathered, or its output summed, at no cost."""
    (outputs,) = product.outputs
    assignments = tokens * model.top_k
    weights = product.inputs * outputs
    inner_width = outputs if product.inputs == model.hidden else product.inputs
    activations = tokens * model.hidden + assignments * inner_width
    gradient_bytes = 8 if accumulates else 4
    return Work(6 * assignments * weights, 6 * activations + (4 + gradient_bytes) * model.experts * weights)


def _attended_pairs(model: Model, sample: Sample, is_last: bool) -> int:
    queries = sample.predicted if is_last else range(sample.length)
    if model.family == "bert":
        return len(queries) * sample.length
    return sum(queries) + len(queries)  # The query at place p sees p + 1 keys.


def _micro_batch(model: Model, batch: Batch, accumulates: bool) -> Work:
    batch_samples = samples(model, batch)
    tokens = sum(sample.length for sample in batch_samples)
    predicted = sum(len(sample.predicted) for sample in batch_samples)
    hidden = model.hidden
    queries = _query_width(model)
    keys = _key_width(model)
    work = Work()
    for block in range(model.layers):
        is_last = block == model.layers - 1
        rows = predicted if is_last else tokens
        input_grad = block > 0 or not model.lora
        projections = [Layer(rows, queries), Layer(tokens, keys), Layer(tokens, keys)]
        work += _product(hidden, projections, model.lora, input_grad, accumulates)

        pairs = sum(_attended_pairs(model, sample, is_last) for sample in batch_samples)
        work += Work(12 * pairs * queries, 2 * 6 * (rows * queries + tokens * keys))

        for product in _after_attention(model):
            if product.is_of_experts:
                work += _experts_product(model, product, rows, accumulates)
                continue
            layers = [Layer(rows, outputs) for outputs in product.outputs]
            work += _product(product.inputs, layers, model.lora, True, accumulates)
    head_rank = 0 if model.lora else None
    for outputs in _head_widths(model):
        work += _product(hidden, [Layer(predicted, outputs)], head_rank, True, accumulates)
    return work


def of(model: Model, batches: Sequence[Batch]) -> Work:
    count = trained_parameters(model)
    work = Work(bytes=OPTIMIZER_BYTES * count // RANKS, syncs=1, wire=(4 + 2) * count * (RANKS - 1) / RANKS)
    for index, batch in enumerate(batches):
        work += _micro_batch(model, batch, accumulates=index > 0)
    return work
