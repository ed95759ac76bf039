"""Keeping a run's replays on the disk, from a thread of their own, and reading them back."""

import errno
import os
import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from asyncrl.algorithms.off_policy import OffPolicy
from asyncrl.errors import Fault, Phase
from asyncrl.learner.messages import ReplayRestored
from asyncrl.process.heartbeat import Heartbeat
from asyncrl.replay.columns import Column, pack, unpack
from asyncrl.storage import replay_log
from asyncrl.storage.replay_log import ReplayLog, Span

#: Steps become a record at a checkpoint, or when they take this much memory. That is all that a stop has to write.
_RECORD_BYTES = 16 << 20
#: The memory for records that a slow or full disk has not taken yet. Beyond it, the oldest are left out.
_BACKLOG_BYTES = 256 << 20
_ADVICE = "Make room on that disk, lower algo.replay_size, or set checkpoint.replay=false."


@dataclass(frozen=True)
class _Unwritten:
    policy: _Policy
    span: Span
    columns: list[Column]
    size: int


class _Policy:
    """One policy's replay, its log, and the steps of finished updates that are in no record yet."""

    def __init__(self, algorithm: OffPolicy[Any, Any], log: ReplayLog, step: int) -> None:
        self.algorithm, self.replay, self.log = algorithm, algorithm.replay, log
        self._columns: list[Column] = []
        self._first, self._continues = step, False
        self._steps = self._size = 0

    @property
    def limits(self) -> tuple[int, float]:
        return self.replay.capacity, self.algorithm.settings.replay_memory_mb * 1e6

    @property
    def record_is_due(self) -> bool:
        steps, size = self.limits
        return self._steps >= steps / replay_log.FILES or self._size >= min(_RECORD_BYTES, size / replay_log.FILES)

    def collect(self) -> None:
        if added := self.replay.take_added():
            self._columns += added
            self._steps += len(added) * len(added[0])
            self._size += len(added) * added[0].nbytes

    def end_record(self, step: int) -> list[_Unwritten]:
        if step <= self._first:
            return []
        record = _Unwritten(self, Span(self._first, step, self._steps, self._continues), self._columns, self._size)
        self._columns, self._first, self._continues = [], step, True
        self._steps = self._size = 0
        return [record]

    def restore(self, step: int, heartbeat: Heartbeat) -> int | None:
        """Returns how many of the run's steps are missing, or None if nothing was saved."""
        first, records = self.log.newest(self.replay.capacity)
        if first is None:
            return None
        reached, missing = first, step - first
        for record in records:
            heartbeat.proceed(Phase.MODEL)
            if (content := self.log.read(record)) is None:
                continue
            if not record.span.continues or record.span.first != reached:
                self.replay.end_streams()
            if content:
                columns, layouts = unpack(content)
                if not self._fits(columns[0]):
                    continue
                self.replay.restore(columns, layouts)
            reached = record.span.last
            missing -= record.span.last - record.span.first
        self.replay.end_streams()
        self.algorithm.prioritize_restored()
        return max(0, missing)

    def _fits(self, column: Column) -> bool:
        """Only files from another run would not."""
        shapes = [*(shape for shape, _ in self.algorithm.spaces.obs_specs), (self.algorithm.model.action_size,)]
        return [array.shape[1:] for array in (*column.obs, column.actions)] == shapes


class ReplayKeeper:
    """The learner only hands over batches that it already holds. Packing and writing them is the thread's work."""

    def __init__(self, algorithms: Mapping[str, OffPolicy[Any, Any]], run_dir: Path, step: int) -> None:
        """`algorithms` are by policy, or under "" with one agent. `step` is that of the checkpoint to go on from."""
        self._run_dir: Callable[[], Path] = lambda: run_dir
        self._step = self._checkpoint_step = step
        self._policies = {name: _Policy(x, self._log_of(name), step) for name, x in algorithms.items()}
        self._enabled = all(algorithm.config.checkpoint.replay for algorithm in algorithms.values())
        self._set_aside = False
        self._lock = threading.Lock()
        self._backlog: deque[_Unwritten] = deque()
        #: The thread lives while there is work. `_asked` says that more has come since it last looked.
        self._writer: threading.Thread | None = None
        self._asked = False
        self._spare = 0
        self._warnings: deque[Fault] = deque()
        self._told: set[str] = set()

    def restore(self, heartbeat: Heartbeat, *, other_env: bool) -> list[ReplayRestored | Fault]:
        """Fill the replays as they were at the checkpoint. Returns what the user should be told."""
        self._set_aside = other_env or not self._enabled
        news: list[ReplayRestored | Fault] = []
        for name, policy in self._policies.items() if self._step else ():
            whose, folder = f"the replay of policy {name}" if name else "its replay", self._folder_of(name)
            refills = "The replay starts empty, and updates go on once it has algo.learning_starts steps."
            if self._set_aside:
                if policy.log.newest(1)[1]:
                    reason = "the env has changed" if self._enabled else "checkpoint.replay is false"
                    advice = (
                        f"Its files go to {folder / replay_log.SET_ASIDE}. If the env's steps and rewards are as they "
                        f"were, you can stop the run, move them back into {folder} and resume."
                    )
                    news.append(Fault("disk", f"does not use {whose}", f"{reason}.", outcome=refills, advice=advice))
            elif (missing := policy.restore(self._step, heartbeat)) is None:
                news.append(Fault("disk", f"did not find {whose}", f"{folder} holds none.", outcome=refills))
            else:
                steps = min(policy.replay.steps, policy.replay.capacity)
                if missing:
                    detail = f"{missing:,} steps of the run are damaged or missing in {folder}."
                    outcome = "Nothing else is lost." if steps else refills
                    news.append(Fault("disk", f"could not restore all of {whose}", detail, outcome=outcome))
                news.append(ReplayRestored(name or None, steps))
        return news

    def start(self, run_dir: Callable[[], Path], spare: int) -> None:
        """From here on the folder is changed. The replays always leave `spare` bytes of the disk free."""
        self._run_dir, self._spare = run_dir, spare
        for policy in self._policies.values():
            try:
                policy.log.take_over(set_aside=self._set_aside)
            except OSError as error:
                self._could_not_save(error)
            if self._enabled:
                policy.replay.keep_added()

    def note(self, step: int) -> None:
        """An update has finished, and brought the run to this step."""
        with self._lock:
            self._step = step
            for policy in self._policies.values():
                policy.collect()
                if policy.record_is_due:
                    self._submit(policy.end_record(step))

    def flush(self) -> None:
        """Have the steps of all finished updates written, as their checkpoint is about to be."""
        with self._lock:
            for policy in self._policies.values() if self._enabled else ():
                self._submit(policy.end_record(self._step))

    def checkpointed(self, step: int, wait_s: float) -> bool:
        """A crash now goes back to this step. Returns whether the thread has done what it can within `wait_s`."""
        with self._lock:
            self._checkpoint_step = step
            if self._enabled:
                self._submit([])
            writer = self._writer
        if writer:
            writer.join(wait_s)
        return not (writer and writer.is_alive())

    def give_way(self, size: int) -> bool:
        """Delete the oldest steps from a disk that is `size` bytes short. Returns whether there were any."""
        folder = self._run_dir() / replay_log.FOLDER
        if gave := replay_log.give_up(folder, size):
            outcome = "Training goes on with all of it, but a resume would get only the newest steps."
            self.warn("deleted the oldest steps of its saved replay", f"the disk of {folder} is full.", outcome)
        return gave

    def warn(self, action: str, detail: str, outcome: str, advice: str = _ADVICE) -> None:
        if action not in self._told:
            self._told.add(action)
            self._warnings.append(Fault("disk", action, detail, outcome=outcome, advice=advice))

    def take_warnings(self) -> list[Fault]:
        return [self._warnings.popleft() for _ in range(len(self._warnings))]

    def _submit(self, records: list[_Unwritten]) -> None:
        self._backlog += records
        while len(self._backlog) > len(self._policies) and sum(x.size for x in self._backlog) > _BACKLOG_BYTES:
            self._backlog.popleft()
            outcome = "Training goes on with all of it, but a resume would lack those steps."
            self.warn("left steps out of its saved replay", "the disk does not keep up.", outcome)
        self._asked = True
        if self._writer is None:
            self._writer = threading.Thread(target=self._write_while_asked, name="asyncrl-replay", daemon=True)
            self._writer.start()

    def _write_while_asked(self) -> None:
        while True:
            with self._lock:
                if not self._asked:
                    self._writer = None
                    return
                self._asked = False
            try:
                self._write_backlog()
            except Exception as error:  # what is left of the backlog is tried again with the next record
                self._could_not_save(error)

    def _write_backlog(self) -> None:
        self._prune()
        while True:
            with self._lock:
                if not self._backlog:
                    return
                record = self._backlog[0]
            self._write(record)
            with self._lock:
                if self._backlog and self._backlog[0] is record:
                    self._backlog.popleft()
            self._prune()

    def _write(self, record: _Unwritten) -> None:
        policy = record.policy
        content = pack(record.columns, policy.replay.layouts) if record.columns else b""
        needed = len(content) + self._spare
        if short := replay_log.shortfall(self._run_dir(), needed):
            self.give_way(short)
            if replay_log.shortfall(self._run_dir(), needed):
                raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)}, beside the room kept for checkpoints")
        try:
            policy.log.append(record.span, content, *policy.limits)
        except OSError as error:  # a quota does not show in the free space
            if not (replay_log.is_full_disk(error) and self.give_way(needed)):
                raise
            policy.log.append(record.span, content, *policy.limits)

    def _prune(self) -> None:
        for policy in self._policies.values():
            policy.log.prune(self._checkpoint_step, *policy.limits)

    def _could_not_save(self, error: Exception) -> None:
        detail = f"{getattr(error, 'strerror', None) or repr(error)}: {self._run_dir() / replay_log.FOLDER}"
        self.warn("could not save its replay", detail, "Training and checkpoints go on, and it will try again.")

    def _folder_of(self, name: str) -> Path:
        folder = self._run_dir() / replay_log.FOLDER
        return folder / f"policy-{quote(name, safe='')}" if name else folder

    def _log_of(self, name: str) -> ReplayLog:
        return ReplayLog(lambda: self._folder_of(name), self._step)
