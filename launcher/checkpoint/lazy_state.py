"""A `state_dict()` that is read a tensor at a time, and written as the shards and index that `transformers` loads."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from gacc.launcher.checkpoint import tensor_file

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True, eq=False)
class LazyTensor:
    like: Tensor
    """A meta tensor of the same shape and dtype."""
    load: Callable[[], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        return cls(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), lambda: tensor)

    def map(self, change: Callable[[Tensor], Tensor]) -> "LazyTensor":
        return LazyTensor(change(self.like), lambda: change(self.load()))


@dataclass(frozen=True, eq=False)
class LazyState(Mapping[str, Tensor]):
    tensors: Mapping[str, LazyTensor]
    shard_bytes: int = SHARD_BYTES
    """The most bytes of tensors in a file. A larger tensor has one to itself."""

    @classmethod
    def of(cls, state: Mapping[str, Tensor]) -> "LazyState":
        if isinstance(state, LazyState):
            return state
        return cls({name: LazyTensor.of(tensor) for name, tensor in state.items()})

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name].load()

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def ties(self, name: str, other: str) -> bool:
        """Whether two tensors are the same. One that is left out counts as tied."""
        return self.tensors.get(name) in (None, self.tensors[other]) or torch.equal(self[name], self[other])

    def without(self, names: Collection[str]) -> "LazyState":
        return replace(self, tensors={name: tensor for name, tensor in self.tensors.items() if name not in names})

    def save(self, folder: Path) -> None:
        """Writes `model.safetensors`, or shards and their index."""
        folder.mkdir(parents=True, exist_ok=True)
        shards = self._shards()
        if len(shards) == 1:
            self._write(folder / WHOLE, shards[0])
            return
        weight_map: dict[str, str] = {}
        for number, names in enumerate(shards, 1):
            file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            self._write(folder / file, names)
            weight_map |= dict.fromkeys(names, file)
        total = sum(tensor.like.nbytes for tensor in self.tensors.values())
        index = json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2, sort_keys=True)
        (folder / INDEX).write_text(index + "\n", encoding="utf-8")

    def _shards(self) -> list[list[str]]:
        shards: list[list[str]] = [[]]
        filled = 0
        for name, tensor in self.tensors.items():
            if shards[-1] and filled + tensor.like.nbytes > self.shard_bytes:
                shards.append([])
                filled = 0
            shards[-1].append(name)
            filled += tensor.like.nbytes
        return shards

    def _write(self, path: Path, names: list[str]) -> None:
        likes = {name: self.tensors[name].like for name in names}
        names = sorted(names, key=lambda name: -likes[name].itemsize)
        with path.open("wb") as file:
            file.write(tensor_file.header({n: (likes[n].dtype, likes[n].shape) for n in names}, {"format": "pt"}))
            for name in names:
                file.write(tensor_file.raw(self[name]))
