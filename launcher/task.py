"""What gacc needs to know about the thing that it trains."""

import inspect
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeGuard

from torch import Tensor, nn

from gacc.launcher.errors import InputError

Batch = dict[str, Tensor]
Split = Literal["train", "eval"]

NO_GRADIENT = (
    "No parameter of the model got a gradient from the task's loss. Compute it from the `model` that it is given, "
    "without .detach(), .item() or torch.no_grad()."
)


class Vocabulary(NamedTuple):
    """What LoRA needs to know to train the rows of tokens that the base model never learnt."""

    tables: Sequence[str]
    """The weights of the `nn.Embedding` and the `nn.Linear` head, by their names in `named_parameters()`."""
    stored: int
    """The number of their rows that the base model has."""
    marks: Collection[int]
    """The ids that the data uses, and that the base may never have seen. Its weights decide."""
    added: Collection[int] = ()
    """The ids that are known to be new, with all those from `stored` on."""
    name: Callable[[int], str | None] = str


class Task(Protocol):
    """A model, its data and its loss. No base class is needed.

    In place of `loss`, a task whose samples affect each other has both of:
        encode(model, batch) -> dict[str, Tensor]: one row a sample.
        batch_loss(outputs) -> Tensor: the sum of the loss terms, from the rows of the whole update, in order.

    Optional methods:
        initialise(name, shape): a parameter's first values. With it, `model()` runs with meta parameters.
        verify(model): with `initialise`, checks the model once it has its weights.
        length(sample) -> int: its tokens, so that ranks and micro-batches get equal work.
        packed_lengths(batch) -> list[int] | None: each sample's tokens, if they are packed into one row, for dropout.
        blocks(model) -> list[nn.Module]: the modules to shard, compile or recompute.
        metrics(model, batch) -> dict[str, Tensor]: more sums, divided by `count` in evaluation.
        predict(model, batch) -> dict[str, Tensor] and score(outputs) -> dict[str, float]: one row a sample, and
            numbers from all the rows of an evaluation.
        fingerprint() -> str: identifies the data, so that a resume on other data is refused.
        eval_fingerprint() -> str: identifies the evaluation data, so that scores of other data are not compared.
        signature() -> dict[str, str]: settings that the weights are useless without, so that others are refused.
        export(state, folder): writes `state`, a whole `state_dict()`, for `gacc export`.
        export_adapter(adapter, folder): writes a `PeftAdapter`, for `gacc export --adapter`.
        keep_source(with_weights): on one rank of a new run, copies what `export` needs into the run folder.
        untrained(model) -> list[str]: parameters that pretraining did not give, which train whole under LoRA.
        vocabulary(model) -> Vocabulary | None: the tokens whose own rows may have to train under LoRA.
        generate(prompts, most, predict) -> list[str] and next_tokens(model, batch) -> Tensor: for `eval.prompts`.
        stages(model, count) -> list[nn.Module]: the model in parts, for a pipeline.
        tokens(batch) -> int and flops_per_token(model) -> float: for throughput and FLOPs utilisation.
        describe() -> dict[str, str]: lines for the opening plan.
        prepare(): fetches and caches what the task needs, for `gacc prepare`.
        outline(samples) and describe_plan(read_data): a model and batch with no data, and lines, for `gacc plan`.
        is_quick_to_read() -> bool: whether `gacc plan` may read the data without `--read-data`.
    """

    def model(self) -> nn.Module: ...

    def dataset(self, split: Split) -> Sequence[Any] | None:
        """The samples of a split: anything with `len()` and `[i]`, or None if there is no such split."""

    def collate(self, samples: list[Any], seeds: list[int]) -> Batch:
        """Makes a batch. `seeds[i]` depends only on the run's seed, the epoch and the sample's index."""

    def count(self, batch: Batch) -> int:
        """The number of terms in the loss."""

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """The sum of the loss terms, in fp32."""


def has_method(owner: Any, name: str) -> TypeGuard[Any]:
    """Whether `owner` has an optional method. An attribute of that name, such as `self.tokens`, does not count."""
    found = getattr(owner, name, None)
    return callable(found) and not isinstance(found, nn.Module)


def is_shipped(value: object) -> bool:
    """Whether an object's class is gacc's own. A user's subclass is not."""
    return type(value).__module__.startswith("gacc.")


def takes(owner: Any, name: str, arguments: int) -> bool:
    """Whether `owner` has a method that can be called with that many arguments."""
    try:
        return has_method(owner, name) and bool(inspect.signature(getattr(owner, name)).bind(*range(arguments)))
    except TypeError:
        return False


def has_batch_loss(task: Any) -> bool:
    """Whether a task has `encode` and `batch_loss` in place of `loss`."""
    return not has_method(task, "loss") and has_method(task, "batch_loss")


def forward_name(task: Any) -> str:
    """The name of the method that runs the model in training."""
    return "encode" if has_batch_loss(task) else "loss"


def packed_lengths(task: Any, batch: Batch) -> list[int] | None:
    """Each sample's tokens, if the task says that they lie one after another in the batch's only row."""
    lengths = task.packed_lengths(batch) if has_method(task, "packed_lengths") else None
    return None if lengths is None else [int(length) for length in lengths]


def as_number(value: Any, what: str) -> float:
    """A user's number, which may be NumPy's or a tensor of one element."""
    if math.prod(shape := tuple(getattr(value, "shape", ()))) != 1 or not hasattr(value, "__float__"):
        raise InputError(f"{what} is {f'of shape {shape}' if shape else f'a {type(value).__name__}'}, not one number.")
    return float(value.item() if hasattr(value, "item") else value)


def pads(task: Any) -> bool:
    """Whether a task says that its `collate` pads to the longest sample."""
    return getattr(task, "pads", False) is True
