"""Checks this checkout against each release: `python -m tests.releases`. It needs the git history.

Each release's own code leaves half-finished runs of its recipes and examples, and then resumes, evaluates and exports
them. This checkout must do the same with the same results, and must run the release's examples unchanged.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from tests.releases import inputs, runs, scripts
from tests.releases.cases import RELEASES
from tests.releases.commands import Failed, import_libraries, in_fork, use_code


def record_release(release, cases):
    """The release's half, which is left out for each case that has been recorded already."""
    use_code(release.code)
    for case in cases:
        if not runs.is_recorded(release, case):
            runs.record(release, case)
            print(f"{release.name} {case.name}: recorded", flush=True)


def check_release(release, cases, pattern):
    """This checkout's half. It prints a line for each check, and ends with status 1 if any failed."""
    use_code(None)
    checks = {case.name: (runs.check, case) for case in cases}
    for case in cases:
        if case.example:
            checks[f"examples/{case.example}"] = (runs.check_new_run, case)
    for script in sorted(release.examples.glob("*.sbatch")):
        name = f"examples/{script.name}"
        if re.search(pattern, f"{release.name} {name}"):
            checks[name] = (scripts.check, script)

    failures = 0
    for name, (check, subject) in checks.items():
        with tempfile.TemporaryDirectory(prefix="gacc-today-") as scratch:
            try:
                outcome = check(release, subject, Path(scratch))
            except Failed as error:
                outcome = f"FAILED: {error}"
                failures += 1
        print(f"{release.name} {name}: {outcome}", flush=True)
    if failures:
        sys.exit(1)


def check_all(folder, pattern):
    """Returns whether everything passed."""
    passed = True
    for name, all_cases in RELEASES.items():
        release = inputs.Release(name, folder / name)
        cases = [case for case in all_cases if re.search(pattern, f"{name} {case.name}")]
        if in_fork(inputs.prepare, release) != 0:
            sys.exit(f"{name} could not be set up")
        if in_fork(record_release, release, cases) != 0:
            sys.exit(f"{name}'s own code failed")
        if in_fork(check_release, release, cases, pattern) != 0:
            passed = False
    return passed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.releases", description=__doc__)
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep the releases' runs there, so that a later call reuses them"
    )
    parser.add_argument("--match", default="", metavar="REGEX", help="only some checks, such as '92f0438 sft'")
    options = parser.parse_args()
    import_libraries()
    with tempfile.TemporaryDirectory(prefix="gacc-releases-") as temporary:
        folder = options.keep or Path(temporary)
        passed = check_all(folder.absolute(), options.match)
    if not passed:
        sys.exit("Some checks failed.")
    print("All checks passed.")


if __name__ == "__main__":
    main()
