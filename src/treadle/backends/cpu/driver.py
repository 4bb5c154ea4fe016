"""The native loops that run a list of kernels: one for the caller and one for each worker.

The tasks of a kernel are dealt out in equal ranges, one to each thread, so that a thread meets the
same data step after step. A thread that has finished its own range takes from the others. The
caller waits for finished tasks, never for threads: a worker that is asleep or has lost its core
holds nobody up.

Four pairs of atomic operations order everything else, also on a processor with weak ordering:

    a range is published     -> a task is taken from it    the record, the table and all inputs
    FINISHED is added to     -> the caller reads it        the results of the tasks
    IN_USE is cleared        -> another caller sets it     the words of the pool
    ASLEEP and GENERATION    are sequentially consistent   so that no wake-up is lost
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum

from treadle import system
from treadle.backends.cpu.builder import Carried, Function
from treadle.backends.cpu.isa import Isa
from treadle.backends.cpu.routine import GRID_RANK, Task
from treadle.backends.cpu.values import Int, Pointer, Vec, smaller
from treadle.ir.dtypes import bool_, int32, int64, uint8

#: Words in two cache lines. Words that different threads write are this far apart.
LINE = 16
#: Spin for about 100 microseconds before sleeping; waking up takes half as long.
_SPINS = 4000
_SPINS_WITHIN_A_PROGRAM = 40000
_SPINS_BEFORE_YIELDING = 2000
#: A worker with nothing to do offers its core this often, in case another process is waiting.
_SPINS_BETWEEN_YIELDS = 512


class Record(IntEnum):
    """The words that describe one kernel. A record with no tasks ends the list."""

    TASKS = 0
    GRID = 1
    #: The address of a count, and of that many pairs of a routine and its arguments.
    STAGES = GRID + GRID_RANK
    #: Where in the arena the scratch memory of the threads starts, and how much each has.
    SCRATCH = STAGES + 1
    SCRATCH_BYTES = SCRATCH + 1
    #: -1 for a kernel. Else the offset in the arena of a flag that, if set, stops the program here.
    GATE = SCRATCH_BYTES + 1
    #: At the end of a loop's turn: how many words to go back, until this entry of the table, which
    #: counts the turns, is equal to the first.
    BACK = GATE + 1
    COUNTER = BACK + 1
    WORDS = COUNTER + 1


class Shared(IntEnum):
    """The words of a pool."""

    THREADS = 0
    #: The addresses of `PyThread_acquire_lock` and `PyThread_release_lock`.
    ACQUIRE = 1
    RELEASE = 2
    GENERATION = LINE
    RECORD = LINE + 1
    TABLE = LINE + 2
    #: Counts the kernels that were shared. Unlike the generation, it is set before the ranges.
    LAUNCH = LINE + 3
    STOPPING = LINE + 4
    IN_USE = 2 * LINE
    FINISHED = 3 * LINE
    #: A `Seat` for each thread, the caller first.
    SEATS = 4 * LINE


class Seat(IntEnum):
    #: The tasks still to be taken: the end in the upper half, the next in the lower.
    RANGE = 0
    ASLEEP = LINE // 2
    LOCK = ASLEEP + 1


class Timed(IntEnum):
    """The arguments of `timed`."""

    ROUTINE = 0
    ARGUMENTS = 1
    CLOCK = 2
    #: Nanoseconds: how long all threads have spent in the routine, and when the last one left it.
    BUSY = 3
    END = 4
    WORDS = 8


def run_kernels(isa: Isa) -> str:
    """`(pool, records, arrays)`: 1 if a gate stopped it. `arrays` is a tuple, the arena first."""
    code = Function()
    pool, records, arrays = (code.pointer_parameter(int64) for _ in range(3))
    table = _addresses(code, arrays)
    team = _Team(code, isa, pool)
    record, owns_pool = Carried(records), Carried(code.const(0, bool_))
    stopped = Carried(code.const(0, bool_))

    def go_on() -> Vec:
        return (record.value[Record.TASKS] > 0) & ~stopped.value

    with _while(code, go_on, [record, owns_pool, stopped]):
        tasks, gate = record.value[Record.TASKS], record.value[Record.GATE]
        with code.when(gate >= 0, [stopped]):
            stopped.value = table.follow(0, bool_)[gate]
        with code.when(gate < 0, [owns_pool]):
            parallel = (tasks > 1) & (team.size > 1)
            # If another Python thread has the pool, this one works alone.
            with code.when(parallel & ~owns_pool.value, [owns_pool]):
                owns_pool.value = _swap(pool + Shared.IN_USE, 1).eq(0)
            together = parallel & owns_pool.value
            with code.when(together):
                team.share(record.value, table)
            with code.when(~together), code.loop(tasks) as task:
                team.run_task(record.value, table, task, 0, task.eq(0))
        again = table[record.value[Record.COUNTER]].ne(table[0])
        record.value += again.select(-record.value[Record.BACK], 0) + Record.WORDS
    with code.when(owns_pool.value):
        _publish(pool + Shared.IN_USE, 0)
    return code.finish(stopped.value.select(1, 0))


def work(isa: Isa) -> str:
    """`(pool, thread)`: take tasks until the pool stops."""
    code = Function()
    pool, thread = code.pointer_parameter(int64), code.integer_parameter()
    team = _Team(code, isa, pool)
    with code.repeat(lambda: code.const(1, bool_)):
        seen = _read(pool + Shared.GENERATION)
        with code.when(_read(pool + Shared.STOPPING).ne(0)):
            code.leave()
        team.take_tasks(thread)
        team.wait_for_news(thread, seen)
    return code.finish()


def stop(isa: Isa) -> str:
    """`(pool)`: make the workers return."""
    code = Function()
    pool = code.pointer_parameter(int64)
    _swap(pool + Shared.STOPPING, 1)
    _Team(code, isa, pool).announce()
    return code.finish()


def point() -> str:
    """A routine. Its arguments are a count, and that many triples: `table[a] = table[b] + c`."""
    code = Function()
    arguments, table, _ = (code.pointer_parameter(int64) for _ in range(3))
    with code.loop(arguments[0] * 3, 3) as i:
        table[arguments[i + 1]] = table[arguments[i + 2]] + arguments[i + 3]
    return code.finish()


def repeat() -> str:
    """A routine that runs stages several times, on a copy of the table that they may `point`.

    Its arguments are the size of the table, the number of turns, and the address of the stages.
    """
    code = Function()
    arguments, table, task = (code.pointer_parameter(int64) for _ in range(3))
    own = code.words_on_stack(arguments[0])
    with code.loop(arguments[0]) as i:
        own[i] = table[i]
    with code.loop(arguments[1]):
        _run_stages(arguments.follow(2, int64), own, task)
        task[Task.AFRESH] = 0
    return code.finish()


def run_blocks() -> str:
    """A routine that runs stages on each block of its task.

    Its arguments are the rows of all tasks, of one task and of a block, and the stages' address.
    """
    code = Function()
    arguments, table, task = (code.pointer_parameter(int64) for _ in range(3))
    task[Task.PLACE + 1] = number = task[Task.PLACE]
    rows = smaller(arguments[1], arguments[0] - number * arguments[1])
    with code.loop((rows + arguments[2] - 1) // arguments[2]) as block:
        task[Task.PLACE] = block
        _run_stages(arguments.follow(3, int64), table, task)
        task[Task.AFRESH] = 0
    return code.finish()


def choose() -> str:
    """A routine for a stage with counted extents, any of which may be zero.

    Its arguments are the number of its results and that of the terms in each, and the addresses of
    the stages that run if there are some terms and if there are none.
    """
    code = Function()
    arguments, table, task = (code.pointer_parameter(int64) for _ in range(3))
    stages = arguments.follow((arguments[1] > 0).select(2, 3), int64)
    with code.when((arguments[0] > 0) & (stages[0] > 0)):
        _run_stages(stages, table, task)
    return code.finish()


def timed(clock_stores: bool) -> str:
    """A routine that runs another by the clock, which returns the time or else stores it."""
    code = Function()
    arguments, table, task = (code.pointer_parameter(int64) for _ in range(3))
    stored = code.words_on_stack(1)

    def now() -> Vec:
        returned = code.call(arguments.follow(Timed.CLOCK, uint8), stored)
        return stored[0] if clock_stores else returned

    began = now()
    own = arguments.follow(Timed.ARGUMENTS, int64)
    code.call(arguments.follow(Timed.ROUTINE, uint8), own, table, task)
    ended = now()
    _add(arguments + Timed.BUSY, ended - began)
    code.assign(f"atomicrmw max {arguments + Timed.END}, {ended} seq_cst")
    return code.finish()


def _run_stages(stages: Pointer, table: Pointer, task: Pointer) -> None:
    with stages.code.loop(stages[0] * 2, 2) as i:
        stages.code.call(stages.follow(i + 1, uint8), stages.follow(i + 2, int64), table, task)


def _addresses(code: Function, arrays: Pointer) -> Pointer:
    """The data pointers of a tuple of NumPy arrays, which Python would take 0.8 µs each to read."""
    header = object.__basicsize__ // 8  # a tuple's length and an array's data both follow it
    count = arrays[header]
    table = code.words_on_stack(count)
    with code.loop(count) as i:
        table[i] = arrays.follow(i + tuple.__basicsize__ // 8, int64)[header]
    return table


class _Team:
    def __init__(self, code: Function, isa: Isa, pool: Pointer) -> None:
        self.code, self.isa, self.pool = code, isa, pool
        self.size = pool[Shared.THREADS]
        self.task = code.words_on_stack(Task.WORDS)
        self.last_launch = code.words_on_stack(1)
        self.last_launch[0] = 0

    def seat(self, thread: Vec) -> Pointer:
        return self.pool + (thread * LINE + Shared.SEATS)

    def run_task(
        self, record: Pointer, table: Pointer, number: Vec, thread: Int, afresh: Vec
    ) -> None:
        code, scratch = self.code, table[0] + record[Record.SCRATCH]
        self.task[Task.SCRATCH] = scratch + record[Record.SCRATCH_BYTES] * thread
        self.task[Task.AFRESH] = afresh.select(1, 0)
        for axis in range(GRID_RANK):
            self.task[Task.PLACE + axis] = 0
        with code.when(number > 0):
            for axis in reversed(range(GRID_RANK)):
                size = record[Record.GRID + axis]
                self.task[Task.PLACE + axis], number = number % size, number // size
        _run_stages(record.follow(Record.STAGES, int64), table, self.task)

    def share(self, record: Pointer, table: Pointer) -> None:
        code, pool, tasks = self.code, self.pool, record[Record.TASKS]
        _publish(pool + Shared.FINISHED, 0)
        _publish(pool + Shared.LAUNCH, pool[Shared.LAUNCH] + 1)
        for word, pointer in ((Shared.RECORD, record), (Shared.TABLE, table)):
            _publish(pool + word, code.value(int64, 1, f"ptrtoint {pointer} to i64"))
        with code.loop(self.size) as thread:
            start, end = ((tasks * n + self.size - 1) // self.size for n in (thread, thread + 1))
            _publish(self.seat(thread) + Seat.RANGE, end << 32 | start)
        self.announce()
        self.take_tasks(code.const(0, int64))
        spins = Carried(code.const(0, int64))
        with _while(code, lambda: _read(pool + Shared.FINISHED) < tasks, [spins]):
            self._pause()
            spins.value += 1
            with code.when(spins.value > _SPINS_BEFORE_YIELDING):  # its worker may want this core
                self._yield()

    def announce(self) -> None:
        code, pool = self.code, self.pool
        _add(pool + Shared.GENERATION, 1)
        with code.loop(self.size) as thread:
            seat = self.seat(thread)
            with code.when(_read(seat + Seat.ASLEEP).ne(0)):  # noqa: SIM117
                with code.when(_swap(seat + Seat.ASLEEP, 0).ne(0)):
                    code.call(pool.follow(Shared.RELEASE, uint8), seat[Seat.LOCK])

    def take_tasks(self, thread: Vec) -> None:
        """The record is safe to read only with a task in hand: that keeps the kernel running."""
        code, pool = self.code, self.pool
        with code.loop(self.size) as turn:
            word = self.seat((thread + turn) % self.size) + Seat.RANGE
            seen, done = Carried(_read(word)), Carried(code.const(0, int64))
            with _while(code, lambda: (seen.value & 0xFFFFFFFF) < (seen.value >> 32), [seen, done]):
                # The owner takes from the front and others from the back, so each keeps its data.
                first, last, own = seen.value & 0xFFFFFFFF, (seen.value >> 32) - 1, turn.eq(0)
                rest = seen.value + own.select(1, -1 << 32)
                with code.when(_replace(word, seen.value, rest), [done]):
                    record, table = (pool.follow(w, int64) for w in (Shared.RECORD, Shared.TABLE))
                    launch = pool[Shared.LAUNCH]
                    afresh, self.last_launch[0] = launch.ne(self.last_launch[0]), launch
                    if not self.isa.is_x86:
                        with code.when(afresh):
                            self._fetch_code_again()
                    self.run_task(record, table, own.select(first, last), thread, afresh)
                    done.value += 1
                seen.value = _read(word)
            with code.when(done.value > 0):
                _add(pool + Shared.FINISHED, done.value)

    def wait_for_news(self, thread: Vec, seen: Vec) -> None:
        code, pool, seat = self.code, self.pool, self.seat(thread)
        spins = Carried(code.const(0, int64))
        with _while(code, lambda: _read(pool + Shared.GENERATION).eq(seen), [spins]):
            self._pause()
            spins.value += 1
            with code.when((spins.value % _SPINS_BETWEEN_YIELDS).eq(0)):
                self._yield()
            with code.when(spins.value > _SPINS):
                idle = _read(pool + Shared.IN_USE).eq(0) | (spins.value > _SPINS_WITHIN_A_PROGRAM)
                with code.when(idle):
                    self._sleep(seat, seen)

    def _sleep(self, seat: Pointer, seen: Vec) -> None:
        """Whoever clears the flag decides: if that is the caller, it releases the lock once."""
        code, pool = self.code, self.pool
        _swap(seat + Seat.ASLEEP, 1)
        must_wait = Carried(_read(pool + Shared.GENERATION).eq(seen))
        with code.when(~must_wait.value, [must_wait]):
            must_wait.value = _swap(seat + Seat.ASLEEP, 0).eq(0)
        with code.when(must_wait.value):
            code.call(pool.follow(Shared.ACQUIRE, uint8), seat[Seat.LOCK], 1)

    def _yield(self) -> None:
        self.code.value(int32, 1, self.code.declared(system.YIELD, "i32", []))

    def _pause(self) -> None:
        code = self.code
        if self.isa.is_x86:
            code.emit(code.declared("llvm.x86.sse2.pause", "void", []))
        else:
            self._fetch_code_again()  # the usual way to wait a moment on AArch64

    def _fetch_code_again(self) -> None:
        """An AArch64 core may run code that another has written only after this barrier."""
        self.code.emit(self.code.declared("llvm.aarch64.isb", "void", [self.code.const(15, int32)]))


@contextmanager
def _while(code: Function, condition: Callable[[], Vec], carrying: list[Carried]) -> Iterator[None]:
    with code.when(condition(), carrying), code.repeat(condition, carrying):
        yield


def _read(word: Pointer) -> Vec:
    return word.code.value(int64, 1, f"load atomic i64, {word} seq_cst, align 8")


def _publish(word: Pointer, value: Int) -> None:
    word.code.emit(f"store atomic {word.code.const(value, int64)}, {word} release, align 8")


def _swap(word: Pointer, value: int) -> Vec:
    return word.code.value(int64, 1, f"atomicrmw xchg {word}, i64 {value} seq_cst")


def _add(word: Pointer, value: Int) -> Vec:
    amount = word.code.const(value, int64)
    return word.code.value(int64, 1, f"atomicrmw add {word}, {amount} seq_cst")


def _replace(word: Pointer, old: Vec, new: Vec) -> Vec:
    """Whether `word` still held `old`, and so now holds `new`."""
    outcome = word.code.assign(f"cmpxchg {word}, {old}, {new} seq_cst seq_cst")
    return word.code.value(bool_, 1, f"extractvalue {{i64, i1}} {outcome}, 1")
