"""The command line and the exit status of a script that checks conditions."""

import argparse
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from fed_app.errors import FedwardError

# A condition's description, and whether it holds.
type Checks = Iterator[tuple[str, bool]]


def run_checks(
    parser: argparse.ArgumentParser, generate_checks: Callable[[argparse.Namespace], Checks]
) -> None:
    """Print each check's result, and exit with status 1 if any fails. Adds the option `--out`."""
    default = time.strftime("runs/network_%Y-%m-%d_%H-%M-%S")
    parser.add_argument("--out", type=Path, default=default, help="a new directory for the results")
    options = parser.parse_args()
    options.out = options.out.expanduser().resolve()
    if options.out.exists():
        parser.error(f"{options.out} exists already")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    failure_count = 0
    try:
        for description, has_passed in generate_checks(options):
            print("PASS" if has_passed else "FAIL", description, flush=True)
            failure_count += not has_passed
    except FedwardError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Stopped.")
    print(f"Results and logs: {options.out}")
    if failure_count:
        sys.exit(f"Failed checks: {failure_count}")
