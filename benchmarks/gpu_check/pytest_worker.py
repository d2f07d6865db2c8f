"""The worker for tests. Its arguments are files, or `FILE::FUNCTION`, as for pytest."""

import os
import re
import sys
from multiprocessing.connection import Connection

import pytest

from benchmarks.gpu_check.report import Result
from benchmarks.gpu_check.worker import connect, failure, serve


def _result(report: pytest.TestReport | pytest.CollectReport) -> Result:
    if report.skipped:
        why = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
        return {"outcome": "skipped", "reason": why.removeprefix("Skipped: ")}
    if report.passed:
        return {"outcome": "passed"}
    text = report.longreprtext
    return failure("\n".join(line[1:] for line in text.splitlines() if line.startswith("E ")) or text, text)


class Serving:
    """A pytest plugin that runs the tests that the parent asks for."""

    def __init__(self, connection: Connection, selectors: list[str]) -> None:
        self._connection, self._selectors = connection, selectors
        self._items: dict[str, pytest.Item] = {}
        self._results: dict[str, Result] = {}

    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", "timeout: ignored, since the parent keeps the time")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._results[report.nodeid] = _result(report)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Leaves out the slow tests, except those that need a GPU, compile, or capture a graph."""
        items[:] = [
            x
            for x in items
            if x.get_closest_marker("gpu") or not x.get_closest_marker("slow") or re.search("compile|graph", x.nodeid)
        ]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed or self._results[report.nodeid]["outcome"] == "passed":
            self._results[report.nodeid] = _result(report)

    def pytest_runtestloop(self, session: pytest.Session) -> None:
        names = []
        for selector in self._selectors:
            path, _, function = selector.partition("::")
            file = os.path.relpath(path, session.config.rootpath)
            wanted = f"{file}::{function}" if function else file
            found = {x.nodeid: x for x in session.items if wanted in (x.nodeid.partition("::")[0], _function(x))}
            if not found and file not in self._results:
                self._results[wanted] = failure("there is no such test", "")
            self._items |= found
            names += found or [file if file in self._results else wanted]
        serve(self._connection, lambda _: names, self._run)

    def _run(self, _: str, name: str, __: object) -> Result:
        if item := self._items.get(name):
            self._results[name] = {"outcome": "passed"}
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        return self._results[name]


def _function(item: pytest.Item) -> str:
    return item.nodeid.partition("[")[0]


if __name__ == "__main__":
    files = dict.fromkeys(selector.partition("::")[0] for selector in sys.argv[2:])
    options = ["--disable-plugin-autoload", "-p", "no:cacheprovider", "--tb=short"]
    sys.exit(pytest.main([*options, *files], plugins=[Serving(connect(), sys.argv[2:])]))
