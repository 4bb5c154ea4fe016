"""Give damaged files to the readers, in child processes under a cap on memory and time.

    python -m tests.fuzz.campaign load=20000 geometry=5000 --first 0

A case follows from its reader and its number alone, so `load=1 --first N` repeats case N.
"""

import argparse
import faulthandler
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

from tests.fuzz.readers import READERS

MORE_MEMORY = 1 << 30
#: For one case: seconds of the processor, and seconds on the clock for one that waits.
PROCESSOR_SECONDS, CLOCK_SECONDS = 10, 120


def cap_memory():
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    cap = pages * os.sysconf("SC_PAGE_SIZE") + MORE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def run_cases(name, numbers, folder, outcomes):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    reader = READERS[name](folder)
    cap_memory()
    for number in numbers:
        signal.setitimer(signal.ITIMER_PROF, PROCESSOR_SECONDS)
        signal.alarm(CLOCK_SECONDS)
        try:
            outcomes.send(reader.case(random.Random(number)))
        except Exception:
            print(f"{name} case {number}: {traceback.format_exc(-2)[-1000:]}", flush=True)
            outcomes.send("FAILED")


def fuzz(name, numbers, folder):
    """How often each outcome came. A child that dies fails one case, and another takes over."""
    context, tally = multiprocessing.get_context("fork"), Counter()
    while batch := numbers[tally.total() :][: READERS[name].cases_per_process]:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=run_cases, args=(name, batch, folder, sender))
        child.start()
        sender.close()
        try:
            for _ in batch:
                tally[receiver.recv()] += 1
        except EOFError:
            child.join()
            print(f"{name} case {numbers[tally.total()]}: ended with {child.exitcode}", flush=True)
            tally["FAILED"] += 1
        child.join()
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("counts", nargs="+", metavar="READER=CASES", help=", ".join(READERS))
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    options, failures = parser.parse_args(), 0
    for name, count in (word.split("=") for word in options.counts):
        with tempfile.TemporaryDirectory() as folder:
            tally = fuzz(name, range(options.first, options.first + int(count)), Path(folder))
        print(f"{name}: {dict(tally.most_common())}", flush=True)
        failures += tally["FAILED"]
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
