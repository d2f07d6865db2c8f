"""What gacc needs to know about the thing that it trains."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor, nn

Batch = dict[str, Tensor]
Gather = Callable[[Any], list[Any]]
"""Takes an object of each rank, and returns those of all the ranks, in their order."""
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


class TokenWise(NamedTuple):
    """A module, such as a feed-forward, that maps [..., tokens, width] to the same with no token affecting another."""

    module: nn.Module
    inner: int
    """The width of its widest inner tensor."""
    longest: int
    """The most tokens of one sequence. Short ones that are packed into a long row are not tiled."""
    ends_block: bool
    """Whether the rest of its block, such as a residual add, saves no tensor for backward."""


class Mixture(NamedTuple):
    """The shape of a mixture of experts."""

    layers: int
    """The layers whose experts' loads are counted."""
    experts: int
    balancing_weight: float
    """The factor on the balancing loss. With 0 there is none."""


class Divisible(NamedTuple):
    """For each `parallel` axis, the counts of what its ranks would share, by name. A text says why they cannot."""

    context: Mapping[str, int] | str
    """The ranks along `tensor` share these too."""
    tensor: Mapping[str, int] | str
    expert: Mapping[str, int] | str

    @classmethod
    def by_none(cls, reason: str) -> "Divisible":
        return cls(reason, reason, reason)


class Task(Protocol):
    """A model, its data and its loss. No base class is needed.

    `abilities.py` has all that a task may do beyond this, and `HasBatchLoss` there may take the place of `loss`.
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
