"""What a forward gives an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional as F

from gacc.launcher.errors import InputError
from gacc.ops import divergence, fused
from gacc.ops.cross_entropy import UNSCALED, Scaling
from gacc.ops.divergence import Divergence

_NO_HEAD = (
    "task.objective reads `outputs.head`, but this model gives none: it is a classifier, or its head has a "
    "soft cap, a scale or an adapter. Use `logits()` or `log_probs(labels)`."
)


class Outputs(ABC):
    """A model's outputs, with one row for each of the batch's `labels`."""

    teacher: "Outputs | None" = None
    """Under distillation, the teacher's outputs for the same batch. They have no graph."""

    @property
    @abstractmethod
    def hidden(self) -> Tensor:
        """The final hidden states, [..., width]."""

    @property
    @abstractmethod
    def head(self) -> nn.Linear:
        """The layer that turns `hidden` into the logits."""

    @abstractmethod
    def logits(self) -> Tensor:
        """All the logits, [..., classes]. The methods below need far less memory."""

    @abstractmethod
    def cross_entropy(self, labels: Tensor) -> Tensor:
        """The summed cross-entropy, in fp32. A label of -100 is ignored."""

    @abstractmethod
    def log_probs(self, labels: Tensor) -> Tensor:
        """Each label's log-probability, in fp32 and in the shape of `labels`. It is 0 for a label of -100."""

    @abstractmethod
    def argmax(self) -> Tensor:
        """The likeliest token or class of each row."""

    def divergence(self, teacher: "Outputs", labels: Tensor, settings: Divergence) -> Tensor:
        """The summed loss of distillation, in fp32. A label of -100 is ignored."""
        own, theirs = (each.logits().flatten(0, -2) for each in (self, teacher))
        return divergence.plain(own, theirs, labels.flatten(), settings).sum()


class HiddenStates(Outputs):
    """The outputs of a model that stopped before its head, which is then applied a chunk at a time."""

    def __init__(self, hidden: Tensor, head: nn.Linear, scaling: Scaling = UNSCALED) -> None:
        self._hidden = hidden
        self.layer = head
        self.scaling = scaling

    @property
    def hidden(self) -> Tensor:
        return self._hidden

    @property
    def head(self) -> nn.Linear:
        if self.scaling != UNSCALED:
            raise InputError(_NO_HEAD)
        return self.layer

    def logits(self) -> Tensor:
        return self.scaling.apply(self.layer(self._hidden))

    def cross_entropy(self, labels: Tensor) -> Tensor:
        return fused.linear_cross_entropy(self._hidden, self.layer, labels, self.scaling)

    def log_probs(self, labels: Tensor) -> Tensor:
        return fused.linear_log_probs(self._hidden, self.layer, labels, self.scaling)

    def argmax(self) -> Tensor:
        return fused.linear_argmax(self._hidden, self.layer)

    def divergence(self, teacher: Outputs, labels: Tensor, settings: Divergence) -> Tensor:
        if not isinstance(teacher, HiddenStates):
            return super().divergence(teacher, labels, settings)
        own, theirs = (fused.Projection(each.hidden, each.layer, each.scaling) for each in (self, teacher))
        return fused.linear_divergence(own, theirs, labels, settings)


class WholeLogits(Outputs):
    """The outputs of a `transformers` model whose logits are more than a linear layer's output, scaled or capped."""

    def __init__(self, logits: Tensor, hidden: Callable[[], Tensor] | None = None) -> None:
        self._logits = logits
        self._hidden = hidden

    @property
    def hidden(self) -> Tensor:
        if self._hidden is None:
            raise InputError("task.objective reads `outputs.hidden`, and this model gives none. Use `logits()`.")
        return self._hidden()

    @property
    def head(self) -> nn.Linear:
        raise InputError(_NO_HEAD)

    def logits(self) -> Tensor:
        return self._logits

    def cross_entropy(self, labels: Tensor) -> Tensor:
        return summed_cross_entropy(self._logits, labels)

    def log_probs(self, labels: Tensor) -> Tensor:
        losses = F.cross_entropy(self._logits.flatten(0, -2).float(), labels.flatten(), reduction="none")
        return -losses.view(labels.shape)

    def argmax(self) -> Tensor:
        return self._logits.argmax(-1)


def summed_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), reduction="sum")
