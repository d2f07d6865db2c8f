"""The teacher of a `TextTask`: a second causal backbone, which runs on the student's batches with no graph."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.errors import InputError
from gacc.launcher.model import dropout, frozen_teacher, routing
from gacc.launcher.parallel.groups import Groups
from gacc.launcher.task import Batch, Divisible, Gather
from gacc.recipes.backbones.backbone import Backbone
from gacc.recipes.backbones.outputs import Outputs
from gacc.recipes.backbones.spec import ModelSpec, Workload
from gacc.recipes.backbones.stage import Stage
from gacc.recipes.data.corpus import Corpus
from gacc.recipes.data.tokenizers import loading
from gacc.recipes.data.tokenizers.comparing import first_difference
from gacc.recipes.hub import source

KEY = "task.teacher"


@contextlib.contextmanager
def _named() -> Iterator[None]:
    """A backbone's messages speak of `model.pretrained`, which is the student here."""
    try:
        yield
    except InputError as error:
        message = str(error).replace(source.KEY, KEY)
        raise InputError(message if KEY in message else f"{KEY}: {message}") from None


@contextlib.contextmanager
def _running() -> Iterator[None]:
    """Encloses a forward that leaves no trace in the student's graph, dropout sites or routing."""
    with torch.no_grad(), dropout.paused(), routing.recording(), _named():
        yield


class Teacher:
    """Nothing of it is read until it is built, so an export needs none of its files.

    The methods that take `model` take the student's, of which the launcher has made the teacher a part.
    """

    def __init__(self, name: str, make_backbone: Callable[[], Backbone]) -> None:
        self.name = name
        self._make_backbone = make_backbone

    @cached_property
    def backbone(self) -> Backbone:
        with _named():
            backbone = self._make_backbone()
            backbone.require_style("causal")
        return backbone

    def spec(self, of_student: ModelSpec) -> ModelSpec:
        with _named():
            size = self.backbone.stored_vocab_size(of_student.seq_len)
        assert size is not None
        return replace(of_student, vocab_size=size)

    def require_same_ids(self, corpus: Corpus, of_student: ModelSpec) -> None:
        theirs = loading.load(self.name, KEY, corpus.preprocessor.run_dir)
        used = corpus.used_ids()
        difference = first_difference(corpus.tokenizer, theirs, used)
        size = self.spec(of_student).vocab_size
        if difference is None and max(used, default=0) >= size:
            difference = f"the data has the id {max(used):,}, beyond its vocabulary of {size:,}"
        if difference is not None:
            raise InputError(
                f"{KEY}={self.name} has another tokenizer than {corpus.preprocessor.tokenizer_name}: {difference}. "
                "Choose a teacher that gives the same ids."
            )

    def fetch(self) -> None:
        with _named():
            assert self.backbone.source is not None
            self.backbone.source.weights_folder()

    def build(self, of_student: ModelSpec, is_blank: bool) -> nn.Module:
        spec = self.spec(of_student)
        with _named():
            return self.backbone.blank(spec) if is_blank else self.backbone.build(spec, self.backbone.initialise)

    def try_packing(self, of_student: ModelSpec) -> None:
        with _named():
            self.backbone.try_packing(self.spec(of_student))

    def verify(self, of_student: ModelSpec, model: nn.Module) -> None:
        with _named():
            self.backbone.verify(self.spec(of_student), _part(model))

    def verify_stage(self, of_student: ModelSpec, stage: "TaughtStage", gather: Gather) -> None:
        with _named():
            self.backbone.verify_stage(self.spec(of_student), stage.teacher, gather)

    def outputs(self, model: nn.Module, batch: Batch) -> Outputs:
        teacher = _part(model)
        if teacher.training:  # Something has called `train()` on the whole model.
            teacher.eval()
        with _running():
            return self.backbone.outputs(teacher, batch)

    def stages(self, model: nn.Module, of_student: Sequence[Stage], workload: Workload) -> list[Stage]:
        with _named():
            own = self.backbone.stages(_part(model), len(of_student), workload)
        width = self.backbone.width(_part(model))
        return [TaughtStage(*pair, width) for pair in zip(of_student, own, strict=True)]

    def divisible(self, model: nn.Module, of_student: Divisible) -> Divisible:
        """What both models can be split by. Only one of them need have experts."""
        own = self.backbone.divisible(_part(model))
        context, tensor, expert = map(_both, of_student, own)
        if isinstance(of_student.expert, str) != isinstance(own.expert, str):
            expert = _both({}, own.expert) if isinstance(of_student.expert, str) else of_student.expert
        return Divisible(context, tensor, expert)

    def parallelise(self, model: nn.Module, groups: Groups) -> list[str]:
        groups.attach(_part(model))
        with _named():
            notes = self.backbone.parallelise(_part(model), groups, splits_vocabulary=False)
        whole = ["both vocabularies stay whole, and the ranks share their rows"] if groups.tensor.size > 1 else []
        return [*(f"in the teacher, {note}" for note in notes), *whole]

    def describe(self, of_student: ModelSpec) -> dict[str, str]:
        spec = self.spec(of_student)
        line = f"{self.name}, {self.backbone.title(spec)}; frozen, and in no checkpoint"
        if spec.vocab_size != of_student.vocab_size:
            line += f"; compared on the first {min(spec.vocab_size, of_student.vocab_size):,} tokens"
        own = {f"teacher's {title}": text for title, text in self.backbone.describe(spec).items() if title == "loss"}
        return {"teacher": line} | own


def _part(model: nn.Module) -> nn.Module:
    teacher = frozen_teacher.of(model)
    if teacher is None:
        raise InputError("The model has no teacher. The launcher adds it to what the task's model() returns.")
    return teacher


def _both(of_student: Any, of_teacher: Any) -> Any:
    """One axis of two `Divisible`s as one."""
    if isinstance(of_student, str):
        return of_student
    if isinstance(of_teacher, str):
        return f"in {KEY}, {of_teacher}"
    return {**of_student, **{f"{name} of the teacher": count for name, count in of_teacher.items()}}


class TaughtStage(Stage):
    """A pipeline stage of each model. Their hidden states travel side by side in one tensor, the teacher's last."""

    def __init__(self, student: Stage, teacher: Stage, teacher_width: int) -> None:
        super().__init__()
        self.student = student
        self.teacher = teacher
        self._teacher_width = teacher_width

    def _apart(self, hidden: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        if hidden is None:
            return None, None
        own, theirs = hidden.tensor_split([hidden.size(-1) - self._teacher_width], -1)
        return own.contiguous(), theirs.detach().contiguous()

    def forward(self, hidden: Tensor | None, batch: Batch) -> Tensor:
        if "cache" in batch:  # Generating needs no teacher.
            alone: Tensor = self.student(hidden, batch)
            return alone
        own, theirs = self._apart(hidden)
        with _running():
            of_teacher = self.teacher(theirs, batch)
        of_student = self.student(own, batch)
        if of_teacher.shape != (*of_student.shape[:-1], self._teacher_width):
            raise InputError(
                f"A pipeline cannot carry the hidden states of {KEY}, {list(of_teacher.shape)}, beside the student's, "
                f"{list(of_student.shape)}. Use pipeline.stages=1 with sharding.stage=3."
            )
        return torch.cat([of_student, of_teacher], -1)

    def outputs(self, hidden: Tensor | None, batch: Batch) -> Outputs:
        if "cache" in batch:
            return self.student.outputs(hidden, batch)
        own, theirs = self._apart(hidden)
        with _running():
            of_teacher = self.teacher.outputs(theirs, batch)
        outputs = self.student.outputs(own, batch)
        outputs.teacher = of_teacher
        return outputs
