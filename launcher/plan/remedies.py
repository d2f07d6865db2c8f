"""For a job that no layout fits, the least changes with which one would. Each is checked by planning it."""

import bisect
import itertools
from collections.abc import Iterator, Set
from dataclasses import replace

from gacc.launcher.config import checks, savings, unset
from gacc.launcher.config.savings import Circumstances, Setting
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.plan.hardware import USABLE, Hardware
from gacc.launcher.plan.planner import Planner
from gacc.launcher.plan.records import Remedy
from gacc.launcher.plan.render import size
from gacc.launcher.plan.search import Search

NODE_GPUS = 8
"""A job on one node is taken to have room for this many GPUs there."""
MOST_GPUS = 1024
USUAL_LORA_RANK = 16
_OFFLOADS = ("offload.activations", "offload.optimizer")


def _ladder_end(config: Config, job: Circumstances) -> Setting:
    """Every step that may be taken, except into a pipeline, each of which would need a trace of its own."""
    return [{}, *savings.ladder(config, replace(job, most_stages=1))][-1]


class Shortfall:
    """A job that no layout fits."""

    def __init__(self, planner: Planner, config: Config, hardware: Hardware) -> None:
        self._planner = planner
        self._config = config
        self._hardware = hardware
        self._pinned = unset.pinned(config)

    def thriftiest(self) -> Setting:
        """The layout that needs the least of a device, among those that the model does not refuse."""
        for barred in (set(), {"activation_checkpointing"}):
            search = Search(self._planner, self._config, self._hardware, self._pinned | barred)
            try:
                self._planner.stage(self._config.override(_ladder_end(self._config, search.job())), self._hardware)
            except InputError:
                continue
            return _ladder_end(self._config, search.job())  # Again, since the trace may have shown dropout.
        return {}

    def _layout(self, config: Config, hardware: Hardware, pinned: Set[str], any_split: bool = False) -> Setting | None:
        """A layout that fits, or None. It tries only the thriftiest, and that with fewer offloads for a small host."""
        try:
            checks.check(config)
            checks.check_ranks(config, hardware.ranks)
            search = Search(self._planner, config, hardware, pinned)
            job = replace(search.job(), split_matters=False) if any_split else search.job()
            barred: list[tuple[str, ...]] = [()]
            if hardware.ram is not None:
                barred += [_OFFLOADS[:1], _OFFLOADS[1:], _OFFLOADS]
            ends = (_ladder_end(config, replace(job, pinned={*pinned, *keys})) for keys in barred)
            return search.first_that_fits(ends, job)
        except InputError:
            return None

    def remedies(self, thriftiest: Setting) -> Iterator[Remedy]:
        yield from self._changing_pinned_keys()
        yield from self._splitting_anyway()
        yield from self._more_gpus({})
        if self._config.lora.quantize is None and self._planner.data.resumed is None:
            yield from self._quantising()
        yield from self._more_memory(self._config.override(thriftiest))

    def _freed(self, keys: Set[str]) -> Setting | None:
        """The values of those pinned keys in a layout that fits, if one does once they may change."""
        eager: Setting = {"cuda_graphs": False} if "cuda_graphs" in keys and self._config.cuda_graphs else {}
        layout = self._layout(self._config.override(eager), self._hardware, self._pinned - keys)
        if layout is None:
            return None
        return eager | {key: value for key, value in layout.items() if key in keys}

    def _changing_pinned_keys(self) -> Iterator[Remedy]:
        needed = self._freed(self._pinned)
        if not needed:
            return
        for key in list(needed):  # Each key is left as the user set it, if a layout then still fits.
            needed = self._freed(needed.keys() - {key}) or needed
        yield Remedy(f"Only what you set for {' and '.join(needed)} is in the way.", savings.overrides(needed))

    def _splitting_anyway(self) -> Iterator[Remedy]:
        reason = self._planner.why_split_matters
        layout = self._layout(self._config, self._hardware, self._pinned, any_split=True) if reason else None
        if layout is not None:
            split = {key: value for key, value in layout.items() if key.startswith("accumulation.")}
            text = f"A smaller micro-batch is enough, but it changes the result, since {reason}."
            yield Remedy(text, savings.overrides(split))

    def _more_memory(self, thriftiest: Config) -> Iterator[Remedy]:
        hardware = self._hardware
        peak = self._planner.stage(thriftiest, hardware).memory.total
        needed = self._planner.host(thriftiest, hardware).needed
        larger = []
        if hardware.gpu is not None and not hardware.holds(peak, 0):
            larger.append(f"GPUs of {_room_for(peak)}")
        if not hardware.holds(0, needed):
            larger.append(f"nodes with {_room_for(needed)} of RAM")
        if larger:
            yield Remedy(f"A layout fits on {' and '.join(larger)}, or more.", [])

    def _quantising(self) -> Iterator[Remedy]:
        setting: Setting = {"lora.quantize": "nf4"}
        if self._config.lora.rank is None:
            setting = {"lora.rank": USUAL_LORA_RANK} | setting
        if self._layout(self._config.override(setting), self._hardware, self._pinned) is not None:
            yield Remedy("QLoRA is enough, but it changes the result.", savings.overrides(setting))
        elif self._config.lora.rank is not None:
            yield from self._more_gpus(setting)

    def _more_gpus(self, setting: Setting) -> Iterator[Remedy]:
        """The fewest GPUs on which the config with `setting` fits."""
        config = self._config.override(setting)
        larger = [each for each in _larger(self._hardware) if _divides(config, each)]

        def fits(hardware: Hardware) -> bool:
            return self._layout(config, hardware, self._pinned) is not None

        if not larger or not fits(larger[-1]):
            return
        high = 1
        while high < len(larger) and not fits(larger[high - 1]):  # Most jobs need only a few more.
            high *= 2
        least = larger[bisect.bisect_left(larger, True, high // 2, min(high, len(larger)) - 1, key=fits)]
        words = savings.overrides(_asking_for(config, least) | setting)
        what = f"{least.ranks:,} GPUs" if least.device == "cuda" else f"{least.nodes:,} nodes"
        also = " with QLoRA, which changes the result" if setting else ""
        yield Remedy(f"{what} are enough{also}.", words)


def _room_for(needed: int) -> str:
    """The memory whose usable share is that many bytes. The factor keeps three digits from rounding it down."""
    return size(1.005 * needed / USABLE)


def _larger(hardware: Hardware) -> Iterator[Hardware]:
    """Ever more ranks: first more GPUs on a job's only node, and then more nodes."""
    if hardware.device == "cuda" and hardware.nodes == 1:
        for per_node in range(hardware.per_node + 1, NODE_GPUS + 1):
            hardware = replace(hardware, per_node=per_node)
            yield hardware
    for nodes in itertools.count(hardware.nodes + 1):
        if nodes * hardware.per_node > MOST_GPUS:
            return
        yield replace(hardware, nodes=nodes)


def _divides(config: Config, hardware: Hardware) -> bool:
    try:
        checks.check_ranks(config, hardware.ranks)
    except InputError:
        return False
    return True


def _asking_for(config: Config, hardware: Hardware) -> Setting:
    """The overrides that give a job those ranks."""
    setting: Setting = {}
    if hardware.nodes != config.slurm.nodes:
        setting["slurm.nodes"] = hardware.nodes
    if hardware.device == "cpu":
        return setting
    is_on_slurm = hardware.nodes > 1 or config.slurm.gpus is not None
    if is_on_slurm and config.slurm.gpus != hardware.per_node:
        kind, colon, _ = str(config.slurm.gpus_per_node).rpartition(":")
        setting["slurm.gpus_per_node"] = f"{kind}{colon}{hardware.per_node}"
    if config.launch.nproc != hardware.per_node and (config.launch.nproc != "auto" or not is_on_slurm):
        setting["launch.nproc"] = hardware.per_node
    return setting
