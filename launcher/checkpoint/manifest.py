"""`manifest.json`: everything in a checkpoint except the tensors' bytes."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError, field_serializer

from gacc.launcher.checkpoint.progress import Progress
from gacc.launcher.errors import InputError
from gacc.launcher.model.chosen_rows import TokenRows
from gacc.ops.placement import Runs

FORMAT = 7
"""The newest format. 2 added `lora`, 3 its `token_rows`, 4 its `quantised`, 5 its `stacks`, 6 an entry's `runs`, and 7
the adapter's `rslora`."""
FILE = "manifest.json"
WEIGHTS = "weights"
AVERAGE = "weights_ema"


class Damaged(Exception):
    """Why a checkpoint cannot be trusted."""


class Entry(NamedTuple):
    """A slice of one flattened tensor, stored in a part under the key `kind/name`."""

    kind: str
    """`weights`, `weights_ema`, or the name of a moment or of other optimizer state."""
    name: str
    offset: int
    """The index of its first element in the whole tensor."""
    length: int
    runs: Runs | None = None
    """Where its elements lie, if not one after another. That is so in a matrix that ranks split by columns."""

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.name}"


class Part(BaseModel):
    file: str
    bytes: int
    sha256: str
    entries: list[Entry]

    @field_serializer("entries")
    def _without_empty_runs(self, entries: list[Entry]) -> list[tuple[Any, ...]]:
        return [entry[:-1] if entry.runs is None else entry[:] for entry in entries]


class Stored(BaseModel):
    shape: tuple[int, ...]
    dtype: str


class Adapter(BaseModel):
    """What a LoRA checkpoint says of its adapters, and of the base model that it leaves out."""

    rank: int
    alpha: float
    dropout: float
    transposed: list[str]
    """The `lora_A` of each layer or stack whose weight is stored as [inputs, outputs]."""
    also_trained: list[str]
    base: dict[str, str]
    """The digest of each frozen parameter."""
    base_is_kept: bool
    """Whether those are in the run folder's `base/`, and not the task's first weights."""
    token_rows: TokenRows | None = None
    peft_faults: dict[str, str] | None = None
    """The layers that `peft` would get wrong, each with the reason. None if the run could not tell, or did not look."""
    quantised: list[str] = []
    """The frozen weights that were held in NF4. Their digests are those of the values that were quantised."""
    quantised_transposes: list[str] = []
    """Those of them whose blocks of 64 run through their transposes."""
    stacks: list[str] | None = None
    """The projections of stacked experts that have adapters. None for a run from before experts could have any."""
    rslora: bool = False
    replaced: list[str] = []
    """The frozen parameters that came with the adapter which the run started from, such as a resized embedding."""

    @property
    def with_experts(self) -> bool:
        """Whether `lora.targets`, and its default, take in stacked experts. A run keeps that for good."""
        return self.stacks is not None


class Manifest(BaseModel):
    progress: Progress
    batch_size: int
    config: dict[str, Any]
    data: dict[str, Any]
    """What identifies the training data."""
    eval_data: dict[str, Any] = {}
    """What identifies the data that the scores are of."""
    states: dict[str, Any]
    """The `state_dict()` of each strategy, callback and data set that has one."""
    moments: list[str]
    exports: bool
    """Whether the task has an `export` method."""
    tensors: dict[str, Stored]
    aliases: dict[str, str]
    """The other names of tied tensors."""
    signature: dict[str, str] = {}
    """The task's `signature()`."""
    parts: list[Part] = []
    lora: Adapter | None = None

    @property
    def scores(self) -> dict[str, float | None]:
        """The scores of these very weights, if they were evaluated."""
        return self.progress.scores if self.progress.evaluated == self.progress.step else {}

    @property
    def needs_first_weights(self) -> bool:
        """Whether this is a LoRA checkpoint whose base is the task's first weights, which the run does not keep."""
        return self.lora is not None and not self.lora.base_is_kept

    @property
    def version(self) -> int:
        """The lowest format that can hold this checkpoint, so that older releases read what they can."""
        if self.lora is not None and self.lora.rslora:
            return 7
        if any(entry.runs for part in self.parts for entry in part.entries):
            return 6
        if self.lora is None:
            return 1
        if self.lora.stacks:
            return 5
        if self.lora.quantised:
            return 4
        return 2 if self.lora.token_rows is None else 3

    def stored_name(self, name: str) -> str:
        """The name that a tensor is saved under, which for a tied one may be another."""
        return self.aliases.get(name, name)

    def text(self) -> str:
        body = self.model_dump(exclude={"lora"} if self.lora is None else None)
        return json.dumps({"format": self.version, "sha256": _digest(body), "checkpoint": body}, separators=(",", ":"))


def _digest(body: object) -> str:
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()


def read(folder: Path) -> Manifest:
    try:
        outer = json.loads((folder / FILE).read_bytes())
        version = outer["format"]
        body = outer["checkpoint"]
        if outer["sha256"] != _digest(body):
            raise Damaged(f"{FILE} does not match its checksum")
        if version not in range(1, FORMAT + 1):
            raise InputError(
                f"{folder} has checkpoint format {version}, and this gacc reads up to {FORMAT}. Upgrade gacc."
            )
        return Manifest.model_validate(body)
    except OSError as error:
        raise Damaged(f"{FILE} cannot be read: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, RecursionError, ValidationError):
        raise Damaged(f"{FILE} is not a whole manifest") from None
