"""Learning a teacher's distribution of the next token (Hinton et al., 2015), on conversations or on text."""

from typing import Any

from torch import Tensor

from gacc.launcher.errors import InputError
from gacc.launcher.task import Batch
from gacc.ops.divergence import Divergence
from gacc.recipes.backbones.outputs import Outputs
from gacc.recipes.objectives import batches, numbers
from gacc.recipes.objectives.causal import Causal
from gacc.recipes.objectives.chat import Chat
from gacc.recipes.objectives.objective import Context

_DIRECTIONS = ("forward", "reverse")


def _settings(temperature: float, divergence: str, hard_weight: float) -> Divergence:
    if divergence not in _DIRECTIONS:
        raise InputError(f"task.divergence cannot be {divergence!r}. Valid: {', '.join(_DIRECTIONS)}.")
    temperature = numbers.positive(temperature, "temperature")
    return Divergence(temperature, divergence == "reverse", numbers.not_negative(hard_weight, "hard_weight"))


class DistillChat(Chat):
    replayable = True

    def __init__(self, temperature: float = 1.0, divergence: str = "forward", hard_weight: float = 0.0) -> None:
        self.settings = _settings(temperature, divergence, hard_weight)

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return _loss(outputs, batch, self.settings)

    def summary_lines(self, context: Context) -> dict[str, str]:
        return _lines(self.settings)


class DistillText(Causal):
    replayable = True

    def __init__(self, temperature: float = 1.0, divergence: str = "forward", hard_weight: float = 0.0) -> None:
        self.settings = _settings(temperature, divergence, hard_weight)

    def length(self, sample: Any) -> int:
        """It lets `accumulation.micro_tokens` apply to text as it does to conversations."""
        return len(sample) - 1

    def outline(self, samples: int, tokens: int | None, context: Context) -> Batch:
        return super().outline(batches.fitting(samples, tokens, context.corpus.data.seq_len), tokens, context)

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return _loss(outputs, batch, self.settings)

    def summary_lines(self, context: Context) -> dict[str, str]:
        return _lines(self.settings)


def _loss(outputs: Outputs, batch: Batch, settings: Divergence) -> Tensor:
    if outputs.teacher is None:
        raise InputError("Distillation needs a teacher. Use +recipe=distill, with task.teacher.")
    return outputs.divergence(outputs.teacher, batch["labels"], settings)


def _lines(settings: Divergence) -> dict[str, str]:
    order = "student || teacher" if settings.reverse else "teacher || student"
    line = f"distillation, KL({order}) at temperature {settings.temperature:g}"
    if settings.hard_weight:
        line += f", plus {settings.hard_weight:g} x the cross-entropy"
    return {"objective": line}
