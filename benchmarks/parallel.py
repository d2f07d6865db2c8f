"""The `parallel` axes: a rank's activations, the traffic beside the plan and the formula, and the speed.

The speed is on two ranks, beside the tensor and the expert parallelism of `transformers`. Both sides start from the
same files, and take the same rows with AdamW and clipping. `--only` takes activations, traffic, tensor and expert.
"""

import argparse
import functools
import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from benchmarks import footprint, tables
from benchmarks.best import at_their_best
from benchmarks.options import is_chosen
from benchmarks.ours import Gacc
from benchmarks.teams import Step, compare
from gacc.launcher.assembly.instantiate import make_task
from gacc.launcher.config.load import from_dict
from gacc.launcher.distributed.world import World
from gacc.launcher.plan.hardware import assume
from gacc.launcher.plan.predict import predict

LR = 1e-4
DECAY = 0.01
ROUTED_UPDATES = 32
"""The routing decides what one update sends under `parallel.expert`, so its traffic is the mean of this many."""
_NOT_COMPILED = {"ops": {"backend": "torch"}}


class Shape(NamedTuple):
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    vocabulary: int
    length: int
    rows: int
    """Those of an update."""
    experts: int = 0
    top_k: int = 0

    def write(self, folder: Path) -> "Files":
        import transformers

        sizes = {"num_hidden_layers": self.layers, "hidden_size": self.hidden, "intermediate_size": self.ffn}
        sizes |= {"num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads}
        sizes |= {"head_dim": self.hidden // self.heads, "vocab_size": self.vocabulary}
        sizes |= {"max_position_embeddings": self.length, "tie_word_embeddings": False}
        if self.experts:
            sizes |= {"num_experts": self.experts, "num_experts_per_tok": self.top_k, "moe_intermediate_size": self.ffn}
        config = transformers.AutoConfig.for_model("qwen3_moe" if self.experts else "llama", **sizes)
        torch.manual_seed(0)
        transformers.logging.disable_progress_bar()
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        ids = np.random.default_rng(0).integers(self.vocabulary, size=256 * self.rows * self.length, dtype=np.uint16)
        np.save(folder / "ids.npy", ids)
        return Files(self, folder)

    def __str__(self) -> str:
        experts = f", {self.top_k} of {self.experts} experts" if self.experts else ""
        return f"{self.layers} x {self.hidden}{experts}, {self.rows} x {self.length} tokens"


class Files(NamedTuple):
    shape: Shape
    folder: Path

    def tree(self, **parallel: int) -> dict[str, Any]:
        data = {"path": str(self.folder / "ids.npy"), "tokenizer": "bytes", "seq_len": self.shape.length}
        target = "gacc.recipes.hf.HfTask" if self.shape.experts else "gacc.recipes.llama.causal_lm"
        return {
            "task": {"_target_": target, "model": {"pretrained": str(self.folder)}, "data": data},
            "device": "cpu",
            "data": {"shuffle": False},
            "batch": {"size": self.shape.rows},
            "accumulation": {"steps": 1},
            "optimizer": {"_target_": "gacc.ops.optimizers.AdamW", "lr": LR, "weight_decay": DECAY},
            "clip": {"max_norm": 1.0},
            "parallel": parallel,
        }


DENSE = [Shape(8, 512, 8, 4, 1792, 16384, 512, 2), Shape(4, 1024, 16, 4, 3584, 32000, 1024, 1)]
MIXTURES = [Shape(6, 512, 8, 2, 192, 16384, 512, 2, 32, 8), Shape(4, 768, 12, 4, 1024, 16384, 256, 4, 8, 2)]
LONG = [Shape(8, 256, 8, 4, 896, 8192, 2048, 1), Shape(4, 512, 16, 4, 1376, 1024, 512, 4)]
TINY = Shape(2, 32, 4, 4, 64, 256, 32, 2)


@dataclass
class Transformers:
    """A plain loop on a model that `from_pretrained` has split."""

    files: Files
    distribution: dict[str, Any]
    is_fused: bool = False
    experts: str | None = None

    @property
    def choices(self) -> tuple[dict[str, dict[str, Any]], ...]:
        fused = {"fused AdamW": {"is_fused": True}}
        if not self.files.shape.experts:
            return (fused,)
        ways = {
            "all-reduce": {"tp_size": 2, "tp_plan": {}, "ep_size": 2, "ep_implementation": "all_reduce"},
            "all-reduce with tensor parallelism": {"tp_size": 2, "ep_size": 2, "ep_implementation": "all_reduce"},
            "with FSDP": {"fsdp_size": 2, "ep_size": 2},
        }
        return fused, {name: {"distribution": way} for name, way in ways.items()}

    def __call__(self, world: World) -> Step:
        import transformers
        from transformers.distributed import DistributedConfig

        transformers.logging.disable_progress_bar()
        distribution = DistributedConfig(**self.distribution)
        model = transformers.AutoModelForCausalLM.from_pretrained(self.files.folder, distributed_config=distribution)
        kinds = _by_kind(list(model.train().parameters()))
        groups = [{"params": kind, "weight_decay": DECAY if kind[0].dim() > 1 else 0.0} for kind in kinds]
        optimizer = torch.optim.AdamW(groups, LR, fused=self.is_fused, foreach=not self.is_fused)
        samples = make_task(from_dict(self.files.tree())).dataset("train")
        rows = self.files.shape.rows
        updates = itertools.count()

        def step() -> float:
            first = next(updates) * rows
            ids = torch.from_numpy(np.stack([samples[first + row] for row in range(rows)]).astype(np.int64))
            if distribution.dp_size > 1:
                ids = ids.chunk(world.size)[world.rank]
            logits = model(input_ids=ids[:, :-1], use_cache=False).logits
            loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
            loss.backward()
            _clip(kinds)
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(loss := loss.detach())
            return loss.item() / world.size

        return step


def _by_kind(parameters: list[Any]) -> list[list[Any]]:
    """Torch's multi-tensor ops take no mix of plain tensors and those of different meshes."""
    kinds: dict[object, list[Any]] = {}
    for parameter in parameters:
        kinds.setdefault((getattr(parameter, "device_mesh", None), parameter.dim() > 1), []).append(parameter)
    return list(kinds.values())


def _clip(kinds: list[list[Any]]) -> None:
    norms = [torch.nn.utils.get_total_norm([p.grad for p in kind], foreach=True) for kind in kinds]
    whole: list[Tensor] = [norm.full_tensor() if hasattr(norm, "full_tensor") else norm for norm in norms]
    for kind in kinds:
        torch.nn.utils.clip_grads_with_norm_(kind, 1.0, torch.stack(whole).norm(), foreach=True)


def _speed(axis: str, files: Files, options: argparse.Namespace) -> None:
    distribution = {"tp_size": 2} if axis == "tensor" else {"tp_size": 2, "tp_plan": {}, "ep_size": 2}
    peer = {"transformers": Transformers(files, distribution)}
    trainers = {"gacc": Gacc(files.tree(**{axis: 2}))}
    best = at_their_best(peer, 2, options.turns, search=not options.tiny, steps=1, warm_up=1)
    figures = compare(trainers | best, 2, options.turns, steps=2, tolerance=1e-4)
    tables.trainers(f"parallel.{axis}=2 on {files.shape}", figures)


def _measuring(tree: dict[str, Any], world: World) -> Step:
    """In place of a loss, each step gives the bytes of the activations."""
    return lambda: footprint.activations(from_dict(tree | _NOT_COMPILED), world)


def _activation_bytes(tree: dict[str, Any], ranks: int) -> float:
    return compare({"": functools.partial(_measuring, tree)}, ranks, turns=0, steps=0, warm_up=1)[""].losses[0]


def _activations(files: Files) -> list[tuple[object, ...]]:
    """Stage 1 keeps all the rest between updates, so what an update adds is its activations."""
    alone = _activation_bytes(files.tree(), 1)
    rows: list[tuple[object, ...]] = [(files.shape, "one rank", tables.megabytes(alone, 1), "")]
    for axis in ("context", "tensor"):
        split = _activation_bytes(files.tree(**{axis: 4}), 4)
        rows.append(("", f"parallel.{axis}=4", tables.megabytes(split, 1), f"{split / alone:.3f}"))
    return rows


def least_traffic(shape: Shape, axis: str, ranks: int) -> float:
    """The bytes that all the ranks send in an update, in fp32 and at stage 1. docs/parallel.md has the formulas."""
    tokens = shape.rows * shape.length
    head_dim = shape.hidden // shape.heads
    attention = 2 * shape.hidden * (shape.heads + shape.kv_heads) * head_dim
    matrices = 2 * shape.vocabulary * shape.hidden + shape.layers * attention
    feed_forwards = shape.layers * 3 * shape.hidden * shape.ffn
    if axis == "tensor":
        return 4 * (ranks - 1) * (10 * shape.layers + 4) * tokens * shape.hidden
    if axis == "context":
        heads = 2 * (shape.heads + max(shape.kv_heads, ranks))
        exchanged = 2 * shape.layers * tokens * heads * head_dim
        return 4 * (ranks - 1) * (exchanged / ranks + 2 * (matrices + feed_forwards))
    exchanged = shape.layers * tokens * shape.top_k * (4 * shape.hidden + 2)
    return 4 * (ranks - 1) * (exchanged / ranks + 2 * (matrices + shape.layers * shape.experts * shape.hidden))


def _traffic(files: Files, axis: str, ranks: int, tiny: bool) -> tuple[object, ...]:
    tree = files.tree(**{axis: ranks}) | _NOT_COMPILED | {"launch": {"nproc": ranks}}
    if axis == "expert":
        files = files._replace(shape=files.shape._replace(rows=2 * ranks))
        tree["batch"] = {"size": files.shape.rows}
    config = from_dict(tree)
    updates = ROUTED_UPDATES if axis == "expert" and not tiny else 1
    measured = compare({"": Gacc(tree)}, ranks, turns=1, steps=updates, warm_up=1)[""].sent
    planned = predict(config, assume(config)).stages[1].wire
    least = least_traffic(files.shape, axis, ranks)
    sizes = (tables.megabytes(each, 2) for each in (measured, planned, least))
    return files.shape, f"parallel.{axis}={ranks}", *sizes, f"{measured / planned - 1:+.2%}"


def main(options: argparse.Namespace) -> None:
    dense, mixtures, long = DENSE, MIXTURES, LONG
    if options.tiny:
        dense = long = [TINY]
        mixtures = [TINY._replace(experts=4, top_k=2)]
    with tempfile.TemporaryDirectory() as name:

        @functools.cache
        def files(shape: Shape) -> Files:
            return shape.write(Path(tempfile.mkdtemp(dir=name)))

        if is_chosen("activations", options):
            rows = [row for shape in long for row in _activations(files(shape))]
            tables.table("A rank's activations at their peak", ("model", "layout", "MB", "of one rank's"), rows)
        if is_chosen("traffic", options):
            cases = [*itertools.product(long, ("context", "tensor")), *itertools.product(mixtures, ("expert",))]
            sizes = (2,) if options.tiny else (2, 4)
            rows = [_traffic(files(shape), axis, ranks, options.tiny) for shape, axis in cases for ranks in sizes]
            header = ("model", "layout", "MB sent", "by the plan", "by the formula", "sent over planned")
            tables.table("Traffic of an update", header, rows)
        for axis, shapes in ("tensor", dense), ("expert", mixtures):
            for shape in shapes if is_chosen(axis, options) else ():
                _speed(axis, files(shape), options)
