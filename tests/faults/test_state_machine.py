"""Two writers and two readers, interleaved operation by operation, through kills and power cuts.

Their storage is a mount that fails in bursts, lags in its listings, drops and comes back.
SUREFOOT_EXAMPLES=2000 searches for longer, and at random.

Two things are allowed. A power cut may leave the index of a save that was never acknowledged torn.
While listings lag, a reader may get an earlier save than the newest, or hold a lease that no writer
sees.
"""

import contextlib
import errno
import itertools
import os
import random
import sys
import types

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from support import simulated_processes
from support.clock import set_waits
from support.runs import assert_state_at, litter, state_at
from support.simulated_disk import File, os_error
from support.simulated_mount import SimulatedMount
from support.simulated_processes import Process

import surefoot
from surefoot.catalog.scan import Catalog
from surefoot.formats import bundle, native
from surefoot.run import housekeeping, rescue, watch
from surefoot.runtime import exit_status, threads
from surefoot.runtime.logging import log
from surefoot.storage import local, open_store, processes, write_bytes

FOREIGN_FILES = {"notes.txt", "ckpt.0001.data", ".surefoot/notes.txt"}
ALL = 1 << 30
WRITERS, READERS, ANYONE = st.integers(0, 1), st.integers(2, 3), st.integers(0, 3)
OPERATIONS = st.one_of(st.just(ALL), st.integers(1, 8), st.integers(1, 50))


def lost_share():
    error = os_error(errno.ENOENT)
    error.winerror = 53
    return error


ERRORS = [lost_share(), *map(os_error, [errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ENOSPC])]


def name_of(checkpoint):
    return native.parse(checkpoint._reference.prefix)


def value_of(checkpoint):
    """Steps are saved again and again, so each save has a value of its own."""
    return checkpoint._about.metrics["value"]


def score_of(value):
    return random.Random(value).random()


class Program(Process):
    def __init__(self):
        super().__init__()
        self.run = self.watcher = self.held = self.saved = None
        self.step = 0
        self.seen_by_run = set()  # values
        self.runs = []  # Kept, since collecting one would touch the disk out of turn.
        self.due = None  # what a watcher of every checkpoint has yet to yield

    def end(self):
        watchers = [self.watcher.close] if self.watcher else []
        self.kill(*watchers, *(run._committer._withdraw for run in self.runs))


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.patch = pytest.MonkeyPatch()
        self.everyone = [Program() for _ in range(4)]
        self.programs = list(self.everyone)
        self.acknowledged = []
        self.openings = 0
        self.steps = {}  # by value
        self.began = {}  # by value, how many runs had opened when that save began
        self.superseded = set()  # the values of saves that an acknowledged one came after
        self.values = itertools.count(1)
        self.created = set()
        self.torn = set()
        self.verified = set()
        self.changed = True

    @initialize(
        windows=st.booleans(),
        one_host=st.booleans(),
        last=st.sampled_from([1, 2, None]),
        best=st.booleans(),
        seed=st.integers(0, 9),
        may_lag=st.sampled_from([False, False, True]),
    )
    def set_up(self, windows, one_host, last, best, seed, may_lag=False):
        def is_alive(who):
            alive = None if who is None else self.everyone[who].alive
            return alive if one_host else None

        for target, name, value in [
            (os, "urandom", random.Random(seed).randbytes),
            (processes, "identity", lambda: self.everyone.index(simulated_processes.current())),
            (processes, "is_alive", is_alive),
            (threads, "start", lambda *_, **__: None),
            (housekeeping, "_CHECKPOINTS_PER_SKIP", 1),
            (rescue.Rescuer, "rescue", lambda *_: None),  # It needs a second disk.
            (watch, "retry", types.SimpleNamespace(attempts=self.while_the_writers_go_on)),
            (log, "isEnabledFor", lambda _: False),
        ]:
            self.patch.setattr(target, name, value)
        set_waits(self.patch, LISTING_LAG=0, OPERATION_PAUSES=(0, 0), CALL=0)
        self.everyone.append(None)  # The test itself.
        self.keep = last and surefoot.Keep(last, int(best), "score" if best else None)
        self.folder = "C:\\runs\\a" if windows else "/runs/a"
        self.disk = SimulatedMount(windows=windows)
        self.patch.setattr(local, "SYSTEM", self.disk)
        for file in FOREIGN_FILES:
            write_bytes(open_store(self.folder), file, b"mine")
        self.disk.before = self.before_operation
        self.may_lag = self.disk.lagging = may_lag

    def while_the_writers_go_on(self, seconds, _polls):
        """A watcher's waiting, which lasts as long as the saves that are under way."""
        yield
        if seconds:
            for writer in self.programs[:2]:
                writer.proceed()
            yield

    def before_operation(self, operation, path):
        simulated_processes.before_operation(operation, path)
        if self.disk.is_dropped():
            simulated_processes.current().faulted = True
        self.changed |= operation in ("rename", "remove")
        if operation == "open_new" and path.endswith(".index"):
            assert path not in self.created, "a name was used twice"
            self.created.add(path)

    def call(self, number, operations, work):
        """Goes on with the program's call if it is in one, and otherwise starts `work`."""
        program = self.programs[number]

        def guarded():
            try:
                work(program)
            except (surefoot.SaveError, surefoot.PathError):
                if not program.faulted:  # No holder, reader, lag or second writer is an excuse.
                    raise

        if not program.busy:
            program.start(guarded)
        program.proceed(operations)

    def replace(self, number):
        self.programs[number].end()
        self.programs[number] = Program()
        self.everyone.append(self.programs[number])

    def newest_acknowledged(self):
        """What a process must find. Where listings lag, that rests on the state file's hint."""
        return None if self.may_lag else max(map(name_of, self.acknowledged), default=None)

    def check_of_newest(self):
        """For a process that is about to look: a check of the value and the step that it finds."""
        earlier = [] if self.may_lag else list(self.acknowledged)
        superseded = set() if self.may_lag else set(self.superseded)

        def check(value, step):
            assert value not in superseded
            # No run has opened since these began, so none can have gone back from them.
            assert all(step >= c.step for c in earlier if self.began[value_of(c)] == self.openings)

        return check

    def open(self, program, resume):
        floor, check = self.newest_acknowledged(), self.check_of_newest()
        seen = set(map(value_of, self.acknowledged))
        run = surefoot.Run(
            self.folder, keep=self.keep, background=False, max_failures=ALL, patience=0
        )
        program.runs.append(run)
        if resume:
            state, program.step = run.resume(state_at(0))
            assert_state_at(state, value_of(run.resumed) if run.resumed else 0)
            assert floor is None or run.resumed
            check(state["seen"], program.step)
        self.openings += 1
        program.run, program.saved, program.seen_by_run = run, floor, seen

    def save_next(self, program):
        floor, value = self.newest_acknowledged(), next(self.values)
        program.step += 1
        self.began[value], self.steps[value] = self.openings, program.step
        metrics = {"value": value, "score": score_of(value)}
        checkpoint = program.run.save(program.step, state_at(value), metrics=metrics).result()
        if not self.keep:  # It may have skipped the scan that shows what a second writer has saved.
            floor = program.saved
        assert floor is None or name_of(checkpoint) > floor
        program.saved = name_of(checkpoint)
        self.acknowledged.append(checkpoint)
        self.superseded |= program.seen_by_run
        program.seen_by_run = {value}
        self.changed = True
        return checkpoint

    @rule(writer=WRITERS, operations=OPERATIONS, resume=st.sampled_from([True, True, False]))
    def save(self, writer, operations, resume):
        def work(program):
            if not program.run:
                self.open(program, resume)
            dues = [each.due for each in self.programs if each.due is not None]
            checkpoint = self.save_next(program)
            for due in dues:
                due.add(name_of(checkpoint))

        self.call(writer, operations, work)

    @rule(writer=WRITERS, count=st.integers(1, 3))
    def save_several(self, writer, count):
        for _ in range(count):
            self.save(writer, ALL, resume=True)

    @rule(seed=st.integers(0, 999))
    def race(self, seed):
        """Everyone at once, in short turns."""
        draws = random.Random(seed)
        for _ in range(12):
            number, operations = draws.randrange(4), draws.choice([1, 3, 10, 25])
            if number < 2:
                self.save(number, operations, resume=True)
            elif number == 2:
                self.load(number, operations)
            else:
                self.watch(number, operations, every=seed % 2)

    @rule(writer=WRITERS, operations=OPERATIONS)
    def close(self, writer, operations):
        def work(program):
            run, program.run = program.run, None
            with contextlib.suppress(surefoot.SaveError):  # An earlier save's, raised again.
                run and run.close()

        self.call(writer, operations, work)

    @rule(reader=READERS, operations=OPERATIONS)
    def load(self, reader, operations):
        def work(_):
            floor, check = self.newest_acknowledged(), self.check_of_newest()
            with contextlib.suppress(*([] if floor else [surefoot.NotFoundError])):
                state = surefoot.load(self.folder)
                assert_state_at(state, state["seen"])
                check(state["seen"], self.steps[state["seen"]])

        self.call(reader, operations, work)

    @rule(reader=READERS, operations=OPERATIONS, every=st.booleans())
    def watch(self, reader, operations, every):
        def work(program):
            program.held = None
            if not program.watcher:
                program.watcher = surefoot.watch(self.folder, every=every, timeout=0)
                program.seen, program.due = [], set() if every else None
                program.every = every
            due = set(program.due or ()) - set(program.seen)
            checkpoint = None
            try:
                checkpoint = next(program.watcher, None)
            finally:
                if not checkpoint:
                    program.watcher = None
            if checkpoint:
                # A watcher goes back only for a second writer's save.
                now = name_of(checkpoint)
                assert now not in program.seen
                if not (program.every and self.may_lag):
                    assert all(name < now for name in program.seen if name.writer == now.writer)
                program.seen.append(name_of(checkpoint))
            if program.faulted or self.may_lag:  # Its lease may be missing, or unseen.
                program.due = None
            else:
                program.held = checkpoint
                assert not due or (checkpoint and name_of(checkpoint) <= min(due)), "one was missed"

        self.call(reader, operations, work)

    @rule(
        anyone=ANYONE,
        after=st.integers(0, 60),
        error=st.sampled_from(ERRORS),
        times=st.sampled_from([1, 2, 2, 4, 12]),
    )
    def fail_in_a_burst(self, anyone, after, error, times):
        self.programs[anyone].fail(*[None] * after, *[error] * times)
        if anyone < 2:
            self.save(anyone, ALL, resume=True)
        else:
            self.load(anyone, ALL)

    @rule(lagging=st.booleans())
    def lag(self, lagging):
        """Listings leave out every new name from now on, or they catch up."""
        self.disk.lagging = lagging and self.may_lag
        if not lagging:
            self.disk.unlisted.clear()

    @rule(seed=st.integers(0, 999), comes_back=st.sampled_from([True, True, False]))
    def drop_the_mount(self, seed, comes_back):
        self.disk.mounted = False
        for program in self.programs:
            if program.busy:  # A call that is inside the mount just then fails.
                program.fail(os_error(errno.ENOTCONN))
        self.race(seed)
        if comes_back:
            self.mount_again()

    @rule()
    def mount_again(self):
        self.disk.mounted = True

    @rule(anyone=ANYONE)
    def kill(self, anyone):
        self.replace(anyone)

    @rule(seed=st.integers(0, 99), chance=st.sampled_from([0, 0.5, 1]))
    def cut_the_power(self, seed, chance):
        for number in range(4):
            self.replace(number)
        draws = random.Random(seed)
        self.disk = self.disk.restarted(lambda: draws.random() < chance)
        self.disk.release_all()
        self.verified, self.changed = set(), True
        self.disk.before = self.before_operation
        self.patch.setattr(local, "SYSTEM", self.disk)
        # Another writer found the index whole, and took its mark away, before it was flushed. Now
        # nothing tells it from a damaged one, and those are kept.
        listed = set(map(name_of, surefoot.checkpoints(self.folder) + self.acknowledged))
        for entry in Catalog(open_store(self.folder)).scan().checkpoints:
            if not entry.pending and entry.name not in listed:
                self.torn.add(entry.prefix)

    @rule(seed=st.integers(0, 9), shares_delete=st.booleans())
    def scan(self, seed, shares_delete):
        """Another program lets go of the files that it held, and opens some."""
        self.disk.release_all()
        draws = random.Random(seed)
        for file in self.disk.nodes(File):
            if draws.random() < seed / 9:
                file.holders.append(shares_delete)

    @invariant()
    def nothing_is_written_to_the_bare_mount_point(self):
        assert not self.disk.bare.entries

    @invariant()
    def what_must_be_kept_is_whole(self):
        if not self.changed:
            return
        listed, store = surefoot.checkpoints(self.folder), open_store(self.folder)
        for checkpoint in filter(self.acknowledged.__contains__, listed):
            store.stat(bundle.data_file(name_of(checkpoint).prefix, 0, 1))
            if checkpoint not in self.verified:
                assert_state_at(checkpoint.load(), value_of(checkpoint))
                self.verified.add(checkpoint)
        for history in {each._about.history for each in self.acknowledged}:
            saved, kept = (
                [each for each in group if each._about.history == history]
                for group in (self.acknowledged, listed)
            )
            last = max(map(name_of, saved))
            assert any(name_of(each) >= last or each.step > last.step for each in kept)
            if not self.keep:
                assert set(saved) <= set(kept)
                continue
            assert len({c.step for c in kept}) >= min(self.keep.last, len({c.step for c in saved}))
            if self.keep.best:
                best_kept, best = (min(score_of(value_of(c)) for c in g) for g in (kept, saved))
                assert best_kept <= best
        for program in self.programs:
            # No writer can honour a lease that its listing does not show.
            if program.held in self.acknowledged and not self.may_lag:
                assert program.held in listed
        for file in FOREIGN_FILES:
            assert store.stat(file).size == 4
        self.changed = False

    def teardown(self):
        try:
            if hasattr(self, "disk") and not sys.exc_info()[0]:
                self.one_writer_alone_clears_up()
        finally:
            for program in self.programs:
                program.end()
            self.patch.undo()
            exit_status._unsettled.clear()

    def one_writer_alone_clears_up(self):
        self.mount_again()
        self.lag(False)
        for number in range(4):
            self.programs[number].proceed()
        self.what_must_be_kept_is_whole()
        for number in range(4):
            self.replace(number)
        self.disk.release_all()
        self.disk.clock += 3601  # Every lease has expired, and every other writer is given up.
        self.save_several(0, count=1)
        self.close(0, ALL)
        self.what_must_be_kept_is_whole()
        history = self.acknowledged[-1]._about.history
        kept = [c for c in surefoot.checkpoints(self.folder) if c._about.history == history]
        kept = [c for c in kept if c.step <= kept[-1].step]  # What is ahead does not count.
        assert not self.keep or len(kept) <= self.keep.last + self.keep.best
        left = {f for f in litter(self.folder) if not any(prefix in f for prefix in self.torn)}
        assert left == {file.rpartition("/")[2] for file in FOREIGN_FILES}


@contextlib.contextmanager
def two_hosts(last, windows=True):
    machine = Machine()
    try:
        machine.set_up(windows=windows, one_host=False, last=last, best=False, seed=0)
        yield machine
        machine.changed = True
        machine.what_must_be_kept_is_whole()
    finally:
        machine.teardown()


def save_until(machine, writer, operation, ending):
    machine.save(writer, 1, resume=False)
    while machine.disk.log[-1][0] != operation or not machine.disk.log[-1][1].endswith(ending):
        assert machine.programs[writer].busy
        machine.programs[writer].proceed(1)


def test_a_newcomer_on_another_host_cannot_collect_a_save_as_it_is_acknowledged():
    with two_hosts(last=1) as machine:
        save_until(machine, 0, "flush", "-of-00001")
        save_until(machine, 1, "rename", "checkpoint")
        for writer in (0, 1):
            machine.programs[writer].proceed()
        assert len(machine.acknowledged) == 2


@pytest.mark.parametrize("state_file_is_held", [False, True])
@pytest.mark.parametrize("pause", [("flush", "-of-00001"), ("write", ".index")])
def test_nor_one_that_ends_while_it_looks(pause, state_file_is_held):
    """The first writer finishes between any two of the newcomer's operations after its commit."""
    for operations in itertools.count(1):
        with two_hosts(last=None) as machine:
            first, newcomer = machine.programs[:2]
            machine.save(0, ALL, resume=False)
            save_until(machine, 0, *pause)
            if state_file_is_held:
                machine.disk.hold(machine.folder + "\\checkpoint")
            save_until(machine, 1, "flush", ".index")
            newcomer.proceed(operations)
            if not newcomer.busy:
                break
            first.proceed()
            newcomer.proceed()
            assert len(machine.acknowledged) == 3


def test_a_probe_that_is_collected_while_a_scanner_holds_it_refuses_no_folder():
    with two_hosts(last=1, windows=False) as machine:
        save_until(machine, 0, "flush", "")
        [probe] = {path for _, path in machine.disk.log if "probe" in path}
        machine.disk.hold(probe, shares_delete=True)
        machine.save(1, ALL, resume=False)
        machine.programs[0].proceed()
        assert len(machine.acknowledged) == 2


def test_a_watcher_that_starts_at_any_instant_of_a_save_keeps_what_it_yields():
    for operations in itertools.count(1):
        with two_hosts(last=1) as machine:
            writer = machine.programs[0]
            machine.save(0, ALL, resume=False)
            machine.save(0, operations, resume=False)
            if not writer.busy:
                break
            machine.watch(2, ALL, every=True)
            assert machine.programs[2].held
            writer.proceed()


def test_so_does_one_that_starts_at_any_instant_of_a_close():
    for operations in itertools.count(1):
        with two_hosts(last=1) as machine:
            writer = machine.programs[0]
            machine.save(0, ALL, resume=False)
            machine.watch(3, ALL, every=False)
            machine.save(0, ALL, resume=False)
            machine.watch(3, ALL, every=False)  # It leaves the first checkpoint for `close`.
            machine.close(0, operations)
            if not writer.busy:
                break
            machine.watch(2, ALL, every=True)
            assert machine.programs[2].held
            writer.proceed()


_EXAMPLES = os.environ.get("SUREFOOT_EXAMPLES")
TestMachine = Machine.TestCase
TestMachine.settings = settings(
    max_examples=int(_EXAMPLES or 60),
    stateful_step_count=30,
    derandomize=not _EXAMPLES,
    phases=list(Phase) if _EXAMPLES else [Phase.generate],  # Shrinking takes minutes.
)
