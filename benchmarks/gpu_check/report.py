"""The JSON report, which is also all that a later call knows of the earlier ones."""

import json
import os
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.setup import Setup

FORMAT = 2

Result = dict[str, Any]
"""Has an `outcome`: waiting, started, passed, skipped or failed. One that stays `started` was cut off."""


class Report:
    def __init__(self, path: Path, setup: Setup) -> None:
        self.path = path
        self.setup = setup
        self.set_aside: Path | None = None
        self.parts: dict[str, dict[str, Any]] = {}
        self.setups = {setup.name: setup}
        if path.exists() and not self._load():
            self.set_aside = path.replace(path.with_name(f"{path.stem}.old{path.suffix}"))

    def _load(self) -> bool:
        """Takes the file's results, and returns whether it could. Those of a CPU and of a GPU are never mixed."""
        try:
            saved = json.loads(self.path.read_bytes())
            if saved["format"] != FORMAT:
                return False
            was_on_cpu = saved["device"] == "cpu"
            is_on_cpu = self.setup.device == "cpu"
            if was_on_cpu != is_on_cpu:
                return False
            self.setups |= {name: Setup(**fields) for name, fields in saved["setups"].items()}
            self.parts = saved["parts"]
        except (ValueError, KeyError, TypeError):
            return False
        return True

    def part(self, name: str) -> dict[str, Any]:
        return self.parts.setdefault(name, {"results": {}})

    def results(self, part: str) -> dict[str, Result]:
        return self.part(part)["results"]

    def is_stale(self, result: Result) -> bool:
        return "setup" in result and bool(self.setup.changes_from(self.setups[result["setup"]]))

    def current(self, part: str, outcome: str) -> dict[str, Result]:
        """The part's results with that outcome, less the stale ones."""
        return {name: x for name, x in self.results(part).items() if x["outcome"] == outcome and not self.is_stale(x)}

    def is_listed(self, part: str) -> bool:
        return self.part(part).get("listed") == self.setup.name

    def enter(self, part: str, names: list[str]) -> None:
        """Gives the part these tests or measurements, in this order, and drops the results of any others."""
        known = self.results(part)
        results = {name: known.get(name, {"outcome": "waiting"}) for name in names}
        self.part(part).update(listed=self.setup.name, results=results)
        self.write()

    def record(self, part: str, name: str, result: Result) -> None:
        self.results(part)[name] = result | {"setup": self.setup.name}
        self.write()

    def counts(self, part: str) -> Counter[str]:
        return Counter("stale" if self.is_stale(x) else x["outcome"] for x in self.results(part).values())

    def _failures(self) -> dict[str, dict[str, str]]:
        """For each part that has failures, the reason for each."""
        failures = {}
        for part in self.parts:
            failed = self.current(part, "failed")
            if failed:
                failures[part] = {name: result["reason"] for name, result in failed.items()}
        return failures

    def write(self) -> None:
        """Replaces the file in one step. It imports nothing of the launcher, whose packages may be missing."""
        for name, part in self.parts.items():
            part["counts"] = self.counts(name)
        report = {
            "format": FORMAT,
            **asdict(self.setup),
            "failed": self._failures(),
            "parts": self.parts,
            "setups": {name: asdict(setup) for name, setup in self.setups.items()},
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_name(f"{self.path.name}.partial")
        with partial.open("w") as file:
            print(json.dumps(report, indent=1), file=file, flush=True)
            os.fsync(file)
        partial.replace(self.path)
