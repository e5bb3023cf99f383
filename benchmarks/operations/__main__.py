"""python -m benchmarks.operations [SCENARIO ...]: prints what it measured. Exits with 1 on a fault."""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

from benchmarks.operations.faults import (
    run_full_disk,
    run_killed_worker,
    run_killed_write,
    run_tf_serving_faults,
)
from benchmarks.operations.large_requests import run_large_requests
from benchmarks.operations.limits import run_limits
from benchmarks.operations.load import run_audit, run_mixed, run_overload, run_swaps
from benchmarks.operations.records import (
    run_record_faults,
    run_record_lookup,
    run_record_overhead,
    run_record_stops,
)
from benchmarks.operations.replicas import run_replicas
from benchmarks.operations.stalls import run_backlog, run_stalls
from benchmarks.operations.versions import run_versions

ALL = (
    run_mixed,
    run_swaps,
    run_overload,
    run_audit,
    run_killed_worker,
    run_tf_serving_faults,
    run_full_disk,
    run_killed_write,
    run_replicas,
    run_limits,
    run_versions,
    run_stalls,
    run_backlog,
    run_large_requests,
    run_record_overhead,
    run_record_stops,
    run_record_faults,
    run_record_lookup,
)
SCENARIOS = {scenario.__name__.removeprefix("run_"): scenario for scenario in ALL}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"Default: all of {', '.join(SCENARIOS)}.")
    parser.add_argument("--scale", type=float, default=1.0, help="Below 1, the load scenarios are shorter.")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - SCENARIOS.keys():
        parser.error(f"no scenario {', '.join(sorted(unknown))}; there are {', '.join(SCENARIOS)}")
    logging.getLogger("tensorflow").addFilter(lambda record: record.levelno >= logging.ERROR)
    broken = False
    print("| Scenario | What | Measured |\n| --- | --- | --- |")
    for name in arguments.scenarios or SCENARIOS:
        with tempfile.TemporaryDirectory(prefix="whyserve-load-") as directory:
            for check in SCENARIOS[name](Path(directory), arguments.scale):
                broken |= not check.passed
                mark = "" if check.passed else "**FAILED:** "
                print(f"| `{name}` | {check.subject} | {mark}{check.measured} |", flush=True)
    return int(broken)


if __name__ == "__main__":
    sys.exit(main())
