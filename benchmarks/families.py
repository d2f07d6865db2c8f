"""`+recipe=sft` beside TRL on a Qwen3-MoE and a Qwen3.5, whole and with LoRA, on one rank of two threads.

The conversations and the common settings are those of `sft`. With LoRA, `peft` starts from gacc's own first adapter.
Neither side adds the balancing loss. A setting of TRL counts only if it gives gacc's loss at every update.
"""

import argparse
import functools
import math
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import command, sft, tables
from benchmarks.best import KeepingPages
from benchmarks.figures import Figures
from benchmarks.gated import GatedTrainer
from benchmarks.options import is_chosen
from benchmarks.ours import Gacc
from benchmarks.recipes import composed
from benchmarks.teams import Step, compare
from gacc.launcher.config.load import from_dict
from gacc.launcher.distributed.world import World

TOLERANCE = 1e-4
"""The most by which two trainers' losses may differ."""


class Size(NamedTuple):
    width: int
    layers: int
    head_dim: int = 128


TINY = Size(32, 4, 16)
USUAL = Size(512, 8)
LARGE = Size(1024, 4)


def qwen3_moe(size: Size, vocab_size: int) -> Any:
    """The proportions of Qwen3-30B-A3B, with 32 experts where that has 128."""
    import transformers

    heads = 2 * size.width // size.head_dim
    config = transformers.Qwen3MoeConfig(
        vocab_size=vocab_size,
        num_hidden_layers=size.layers,
        hidden_size=size.width,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // 8, 1),
        head_dim=size.head_dim,
        num_experts=32,
        num_experts_per_tok=8,
        moe_intermediate_size=size.width * 3 // 8,
        norm_topk_prob=True,
        tie_word_embeddings=False,
    )
    return transformers.Qwen3MoeForCausalLM(config)


def qwen3_5(size: Size, vocab_size: int) -> Any:
    """The proportions of Qwen3.5-2B. Three layers in four have the gated delta rule."""
    import transformers

    heads = size.width // size.head_dim
    config = transformers.Qwen3_5TextConfig(
        vocab_size=vocab_size,
        num_hidden_layers=size.layers,
        hidden_size=size.width,
        intermediate_size=3 * size.width,
        num_attention_heads=heads // 2,
        num_key_value_heads=max(heads // 8, 1),
        head_dim=2 * size.head_dim,
        linear_num_key_heads=heads,
        linear_num_value_heads=heads,
        linear_key_head_dim=size.head_dim,
        linear_value_head_dim=size.head_dim,
        tie_word_embeddings=True,
    )
    model = transformers.Qwen3_5ForCausalLM(config)
    for name, parameter in model.named_parameters():
        if name.endswith("dt_bias"):
            # Mamba's time steps. The library's forget within a token, and the subnormal numbers would slow TRL.
            steps = torch.empty_like(parameter).uniform_(math.log(0.001), math.log(0.1)).exp()
            parameter.data = steps.expm1().log()
    return model


@dataclass(frozen=True)
class Setting:
    """A way to run TRL. Its loss is always taken in chunks of the trained tokens' logits, which is its default."""

    micro_batch: int = sft.BATCH_SIZE
    padding_free: bool = False
    by_length: bool = False
    """Whether an update's conversations are dealt into its micro-batches by length, to save padding."""
    experts: str | None = None

    def __str__(self) -> str:
        words = ["TRL padding-free" if self.padding_free else "TRL padded"]
        micro_batches = sft.BATCH_SIZE // self.micro_batch
        if micro_batches > 1:
            words.append(f"{micro_batches} micro-batches" + (" by length" if self.by_length else ""))
        if self.experts:
            words.append(f"{self.experts} experts")
        return ", ".join(words)


LAYOUTS = [
    {"padding_free": True},
    {"padding_free": True, "micro_batch": 4},
    {"padding_free": True, "micro_batch": 2},
    {},
    {"micro_batch": 4, "by_length": True},
    {"micro_batch": 2, "by_length": True},
    {"micro_batch": 1},
]
MODELS = {"moe": qwen3_moe, "qwen3_5": qwen3_5}
METHODS = {"whole": [], "lora": ["lora.rank=16"]}
SWEEP = {
    "moe": [Setting(**layout, experts=experts) for experts in ("grouped_mm", "eager") for layout in LAYOUTS],
    "qwen3_5": [Setting(**layout) for layout in LAYOUTS if "padding_free" not in layout],
}
"""`batched_mm` experts would copy an expert's weights for each token. A CPU refuses a padding-free Qwen3.5."""
BEST = {
    ("moe", "whole"): [
        Setting(4, padding_free=True, experts="grouped_mm"),
        Setting(2, by_length=True, experts="grouped_mm"),
    ],
    ("moe", "lora"): [
        Setting(padding_free=True, experts="grouped_mm"),
        Setting(2, by_length=True, experts="grouped_mm"),
    ],
    ("qwen3_5", "whole"): [Setting(2, by_length=True)],
    ("qwen3_5", "lora"): [Setting(2, by_length=True)],
}
"""The fastest setting in `--sweep`, and the fastest of those within 6% of its least memory."""


def trl(tree: dict[str, Any], adapter: Path | None, setting: Setting, world: World) -> Step:
    import peft
    import transformers
    from transformers.trainer_pt_utils import BatchRebalanceSampler

    transformers.logging.disable_progress_bar()
    config = from_dict(tree)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        config.model.pretrained, attn_implementation="sdpa", experts_implementation=setting.experts
    )
    if adapter is not None:
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    trainer = sft.trl_trainer(
        config, model, setting.micro_batch, padding_free=setting.padding_free, router_aux_loss_coef=0.0
    )
    if setting.by_length:
        # The sampler of `batch_rebalance`, unshuffled. That of `group_by_length` would change what an update holds.
        lengths = [len(ids) for ids in trainer.train_dataset["input_ids"]]
        sampler = BatchRebalanceSampler(lengths, sft.BATCH_SIZE, 1, sft.BATCH_SIZE // setting.micro_batch, False)
        trainer._get_train_sampler = lambda *_: sampler
    return GatedTrainer(trainer)


def main(options: argparse.Namespace) -> None:
    if not all(map(find_spec, ("trl", "peft"))):
        print("families needs trl and peft: pip install -e '.[bench]'")
        return
    size = LARGE if options.large else USUAL
    for family, make_model in MODELS.items():
        methods = [method for method in METHODS if is_chosen(f"{family}-{method}", options)]
        if not methods:
            continue
        with tempfile.TemporaryDirectory() as name:
            keys = sft.write_workload(Path(name), functools.partial(make_model, TINY if options.tiny else size))
            for method in methods:
                _run_case(family, method, [*keys, *METHODS[method]], Path(name), options)


def _run_case(family: str, method: str, keys: list[str], folder: Path, options: argparse.Namespace) -> None:
    adapter = None
    if method == "lora":
        adapter = folder / "first-adapter"
        command.first_adapter(adapter, *keys)
    # A sweep meets one setting at a time, since all of them together would fill the machine's memory.
    rounds = [[setting] for setting in SWEEP[family]] if options.sweep else [BEST[family, method]]
    if options.tiny:
        rounds = [BEST[family, method][:1]]
    tree = composed(*keys)
    for settings in rounds:
        peers = {str(each): KeepingPages(functools.partial(trl, tree, adapter, each)) for each in settings}
        figures = compare({"gacc": Gacc(tree), **peers}, 1, options.turns, steps=1, threads=2, tolerance=math.inf)
        _report(f"{family}-{method}", figures)


def _report(case: str, figures: Mapping[str, Figures]) -> None:
    ours = figures["gacc"]
    rows = []
    for name, each in figures.items():
        gap = max(abs(loss - our_loss) for loss, our_loss in zip(each.losses, ours.losses, strict=True))
        comparison = ["", ""]
        if each is not ours:
            comparison = [f"{gap:.0e}", ours.speed_over(each) if gap <= TOLERANCE else "another run"]
        losses = f"{each.losses[0]:.5f}, {each.losses[-1]:.5f}"
        rows.append((name, each.timing(), tables.megabytes(each.peak), losses, *comparison))
    header = "trainer", "ms for an update", "peak MB", "first and last loss", "widest gap in loss", "speed of gacc"
    tables.table(case, header, rows)
