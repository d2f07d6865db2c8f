"""`launch.refit`: choosing the layout that a job goes on with after a rank has run out of memory.

The steps are those of `config/savings.py`. The ranks try each before they train with it, in `training/refitting.py`.
Nothing here imports torch.
"""

from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any

from gacc.launcher.cluster import rank_count
from gacc.launcher.cluster.failure import Failure, RankFailed
from gacc.launcher.cluster.refit_record import Change, Record, Refusal, effect_of, is_allowed, merged
from gacc.launcher.cluster.setback import Memory, Phase, Setback
from gacc.launcher.config import savings, unset
from gacc.launcher.config.savings import Circumstances, Setting
from gacc.launcher.config.schema import Config

_NO_STAGING: Setting = {"checkpoint.staging_mb": 0}
_BARRED = {"split": "A smaller micro-batch", "recomputing": "Recomputing the blocks"}


def spelled(setting: Setting) -> str:
    return " ".join(savings.overrides(setting))


class Refitter:
    """Decides for the whole job, and keeps the run folder's record."""

    def __init__(self, config: Config, record: Record, ranks: int, on_node: int) -> None:
        self._given = config
        self._record = record
        self._ranks = ranks
        self._on_node = on_node
        self._tried: list[Setting] = []
        self._shortage = Setback("")
        """The last failure for lack of memory."""
        self.news = ""
        """What to tell the user of the last decision."""

    def values(self) -> dict[str, Any]:
        """What the ranks are to be given, with `unset.choose`."""
        return self._record.values(self._given, self._ranks)

    def go_on(self, failure: Failure, may_restart: bool = False) -> dict[str, Any] | None:
        """The values to go on with after a failure. None leaves it to be handled as any other.

        Raises if no layout is left, unless a plain restart may still get past the failure.
        """
        setback = failure.setback
        assert setback is not None
        self._learn(setback)
        blamed = self._blamed(failure, setback)
        if blamed is not None:
            if self._acquits(blamed, setback.summary):
                return None
            self._take_back(blamed, setback)
            memory, phase = blamed.memory, blamed.phase
            self.news = f"{spelled(blamed.setting)} does not suit this job: {setback.summary}"
        elif setback.memory is not None:
            memory, phase = setback.memory, setback.phase
            self._shortage = setback
            self.news = setback.summary
        else:
            return None

        accumulation = self._config().accumulation
        may_run_alone = accumulation.micro_batch == 1 or accumulation.micro_tokens is not None
        only_the_trial_failed = blamed is None and setback.phase == "trying two samples" and may_run_alone
        if not only_the_trial_failed:
            setting = self._next(memory, phase)
            if setting is None and may_restart and blamed is None:
                return None
            if setting is None:
                raise self._give_up(failure, memory, phase)
            self._record.add(Change(setting=setting, memory=memory, phase=phase), self._config())
            self._tried.append(setting)
        self._record.write(self._given)
        return self.values()

    def layout(self) -> str:
        """All the changes, as they are typed."""
        return spelled(merged(self._in_force()))

    def _config(self) -> Config:
        return unset.choose(self._given, self.values())

    def _in_force(self) -> list[Change]:
        return list(self._record.in_force(self._given, self._ranks))

    def _learn(self, setback: Setback) -> None:
        """Takes in what the ranks have found, and which changes rank 0 has kept."""
        saved = Record.read(self._given)
        if merged(saved.changes) == merged(self._record.changes):  # Under torchrun, another rank may have been first.
            self._record = saved
        self._record.barred |= setback.barred
        self._record.has_started |= setback.has_started
        for change in self._in_force():
            change.is_tested |= setback.is_tested

    def _blamed(self, failure: Failure, setback: Setback) -> Change | None:
        """The change that caused a failure, if one did."""
        changes = self._in_force()
        new = [change for change in changes if not change.is_kept]
        for change in reversed(new):
            if effect_of(change.setting) in setback.barred:
                return change
        if setback.memory is not None:
            offloads = [change for change in changes if any(key.startswith("offload.") for key in change.setting)]
            filled_the_host = setback.memory == "host" and offloads and not offloads[-1].is_kept
            return offloads[-1] if filled_the_host else None
        named = [change for change in changes if any(key in setback.summary for key in change.setting)]
        suspects = named if named and not failure.restartable else new
        return suspects[-1] if suspects else None

    def _acquits(self, blamed: Change, why: str) -> bool:
        """Whether an unrelated change met the same error. It is then the job's own, and neither counts as refused."""
        record = self._record
        same = [refusal for refusal in record.refused if refusal.why == why]
        if all(refusal.setting.keys() == blamed.setting.keys() for refusal in same):
            return False
        record.refused = [refusal for refusal in record.refused if refusal not in same]
        record.write(self._given)
        return True

    def _take_back(self, blamed: Change, setback: Setback) -> None:
        record = self._record
        effect = effect_of(blamed.setting)
        record.changes.remove(blamed)
        if effect in record.barred:
            record.changes = [each for each in record.changes if each.is_kept or effect_of(each.setting) != effect]
        else:
            record.refused.append(Refusal(setting=blamed.setting, why=setback.summary))

    def _circumstances(self, config: Config) -> Circumstances:
        device = "cuda" if rank_count.gpus(config.device) else "cpu"
        job = Circumstances(self._ranks, self._on_node, device, largest_sizes=self._shortage.largest_sizes)
        if self._shortage.is_one_sample and job.largest_sizes.get("context", 1) > 1:
            # No lower limit on a micro-batch's tokens would help, and the ranks may share that sample.
            tokens = self._shortage.most_tokens
            return replace(job, sample_tokens=tokens, fewest_tokens=max(tokens, config.accumulation.micro_tokens or 0))
        return job

    def _useful(self, memory: Memory, phase: Phase) -> Iterator[Setting]:
        """The steps that could mend a shortage, the cheapest first, whoever set their keys."""
        config = self._config()
        job = self._circumstances(config)
        is_gpus_host = memory == "host" and job.device == "cuda"
        if config.checkpoint.staging_mb != 0 and (phase == "saving" or (is_gpus_host and phase != "building")):
            yield _NO_STAGING
        found = filter(None, (self._step(saving, config, job) for saving in savings.SAVINGS.values()))
        for setting in sorted(found, key=lambda setting: savings.slowdown(config.override(setting), job)):
            if _helps(setting, phase) and (not is_gpus_host or _frees_host_memory(setting, config, phase)):
                yield setting

    def _step(self, saving: savings.Saving, config: Config, job: Circumstances) -> Setting | None:
        """The next step of one kind, past any that was refused or would leave the largest micro-batch as it is."""
        refused = [refusal.setting for refusal in self._record.refused]
        setting = savings.step(saving, config, job)
        while setting is not None:
            is_refused = setting in refused
            tokens = setting.get("accumulation.micro_tokens")
            if (is_refused and effect_of(setting) == "split") or (tokens and self._shortage.is_one_sample):
                return None
            if not is_refused and not (tokens and 0 < self._shortage.most_tokens <= int(tokens)):
                return setting
            config = config.override(setting)
            setting = savings.step(saving, config, job)
        return None

    def _barred(self) -> dict[str, str]:
        barred = {str(effect): why for effect, why in self._record.barred.items()}
        if why := savings.why_config_needs_its_split(self._given):
            barred["split"] = why
        return barred

    def _next(self, memory: Memory, phase: Phase) -> Setting | None:
        for setting in self._useful(memory, phase):
            if effect_of(setting) not in self._barred() and is_allowed(setting, self._config(), self._ranks):
                return setting
        return None

    def _give_up(self, failure: Failure, memory: Memory, phase: Phase) -> RankFailed:
        """The error that ends the job. The run goes back to the last layout that made an update."""
        lines = [failure.message, "The job ran out of memory, and launch.refit has no thriftier layout left."]
        tried = [change.setting for change in self._in_force() if change.setting not in self._tried] + self._tried
        if tried:
            lines.append(f"It tried {', then '.join(map(spelled, tried))}.")
        lines += [f"{spelled(refusal.setting)} failed: {refusal.why}" for refusal in self._record.refused]
        pinned: Setting = {}
        for setting in self._useful(memory, phase):
            effect = effect_of(setting)
            if effect in self._barred():
                lines.append(f"{_BARRED[effect]} could change this task's result: {self._barred()[effect]}.")
            else:
                pinned |= {key: attrgetter(key)(self._given) for key in setting if unset.is_set(self._given, key)}
        if pinned:
            lines.append(f"It left {spelled(pinned)} as you set, or as the run's own config.yaml has it.")
        lines.append("`gacc plan --fit`, with this job's keys, finds a layout that fits or says what the job needs.")

        if self._record.before:
            kept = self._record.kept()
            Record(changes=kept.changes, before=kept.before, job=kept.job).write(self._given)
        return RankFailed(replace(failure, status=1, message="\n".join(lines), restartable=False, setback=None))


def _helps(setting: Setting, phase: Phase) -> bool:
    """Whether a step frees memory in a phase. Building has no activations, and only training keeps any for backward."""
    effect = effect_of(setting)
    if effect == "split":
        return phase != "building"
    if effect == "recomputing":
        return phase not in ("building", "evaluating")
    return True


def _frees_host_memory(setting: Setting, config: Config, phase: Phase) -> bool:
    """Whether a step leaves less in the host memory of a rank that trains on a GPU."""
    if effect_of(setting) == "split":
        return config.offload.activations
    is_sharding = any(key.startswith("sharding.") for key in setting)
    return is_sharding and (config.offload.optimizer or phase == "building")
