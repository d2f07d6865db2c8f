"""The report in words."""

from collections import Counter
from collections.abc import Iterator

from benchmarks.gpu_check.report import Report, Result

_COUNTS = {"started": "cut off", "waiting": "left"}


def earlier(report: Report) -> Iterator[str]:
    """What this call found in the file."""
    yield f"Checking on {report.setup.device}, into {report.path}."
    if report.set_aside:
        yield f"That file was no report that this call can go on with. It is now {report.set_aside}."
    if passed := sum(len(report.current(part, "passed")) for part in report.parts):
        yield f"{passed} results have passed already, and stay. --fresh starts again."
    stale = Counter(x["setup"] for part in report.parts for x in report.results(part).values() if report.is_stale(x))
    for name, count in stale.items():
        changes = "; ".join(report.setup.changes_from(report.setups[name]))
        yield f"{count} results are stale: {changes}. Those that passed run again last."


def _figures(result: Result) -> str:
    if "ms" in result:
        times = f"{result['ms']:.1f} ms ({min(result['turns_ms']):.1f} to {max(result['turns_ms']):.1f})"
        return f"{times}, {result['tokens_per_second']:,.0f} tokens/s, {result['peak_bytes'] / 1e9:.1f} GB"
    rows = result.get("kernels", ())
    return "; ".join(f"{x['kernel']} {x['seconds'] * 1e3:.3f} ms, {x['share_of_copy']:.0%} of a copy" for x in rows)


def progress(report: Report, part: str, name: str) -> str:
    result = report.results(part)[name]
    words = result.get("reason") or _figures(result)
    line = f"{part}: {result['outcome']} in {result['seconds']:.0f} s: {name}" + (f": {words}" if words else "")
    return "\n".join(filter(None, (line, result.get("detail"))))


def lines(report: Report) -> Iterator[str]:
    """Each part's counts, its measurements with their speeds over the baselines, and the names of its failures."""
    for part, entry in report.parts.items():
        counts = [f"{count} {_COUNTS.get(kind, kind)}" for kind, count in sorted(report.counts(part).items())]
        counts += [f"skipped, since it {entry['skipped']}"] if "skipped" in entry else []
        yield f"\n{part}: {', '.join(counts) or 'not run'}"
        passed = report.current(part, "passed")
        for name, result in passed.items():
            bases = [base for base in result.get("beside", ()) if base in passed and base != name]
            speeds = "".join(f"; {passed[base]['ms'] / result['ms']:.2f}x over {base}" for base in bases)
            if figures := _figures(result):
                target = f"; the target is {result['target']}" if result.get("target") else ""
                yield f"  {name}: {figures}{speeds}{target}"
        for name, result in report.current(part, "failed").items():
            yield f"  FAILED {name}: {result['reason']}"
        for reason, count in Counter(x["reason"] for x in report.current(part, "skipped").values()).items():
            yield f"  {count} skipped: {reason}"
