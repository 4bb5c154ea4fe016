"""A step on a fast and a slow core, as laptops mix them: `python -m benchmarks.uneven`.

The worker is slowed by waiting, after each task, for a multiple of the time that the task took.
"""

import statistics

import treadle as td
from benchmarks.runners import captured
from benchmarks.timing import duration, markdown_head, markdown_row, time_steps
from benchmarks.workloads import WORKLOADS
from treadle.backends.cpu import driver
from treadle.backends.cpu.builder import Function
from treadle.ir.dtypes import int64

SLOWDOWN = 3
SECONDS = 0.5


def cycles(code: Function):
    return code.value(int64, 1, code.declared("llvm.readcyclecounter", "i64", []))


class SlowTeam(driver._Team):
    def run_task(self, *arguments):
        start = cycles(self.code)
        super().run_task(*arguments)
        end = start + (cycles(self.code) - start) * SLOWDOWN
        with self.code.repeat(lambda: cycles(self.code) < end):
            pass


def slow_work(isa, work=driver.work):
    team, driver._Team = driver._Team, SlowTeam
    try:
        return work(isa)
    finally:
        driver._Team = team


def main():
    print(markdown_head(["Workload", "Fast core alone", "With the slow one", "Of the ideal gain"]))
    driver.work = slow_work
    for name, workload in WORKLOADS.items():
        step, batches = captured(workload, "float32")
        times = []
        for threads in (1, 2):
            td.set_num_threads(threads)
            step(*batches[0])
            times.append(statistics.median(time_steps(step, batches, SECONDS)))
        gain = (times[0] / times[1] - 1) * SLOWDOWN
        print(markdown_row([name, *map(duration, times), f"{gain:.0%}"]))


if __name__ == "__main__":
    main()
