"""Writing checkpoints from inside the learner, also on a full disk and in the middle of a long gradient step."""

import contextlib
import io
import threading
import time
from collections import deque
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from asyncrl.errors import Fault, Phase
from asyncrl.files import reserve
from asyncrl.learner.messages import Purpose, SaveTerms
from asyncrl.learner.progress import SELF_PLAY_RATING, Progress
from asyncrl.learner.replays import ReplayKeeper
from asyncrl.process.heartbeat import INTERRUPT, Heartbeat
from asyncrl.storage import checkpoints, layout
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.replay_log import is_full_disk
from asyncrl.storage.whereabouts import current_path

_POLL_S = 0.5
#: Each is a whole copy of the algorithm's state.
_MOST_RECENT = 3
#: How long a checkpoint waits for the replay's last steps to reach the disk: in mid-training, and when someone waits.
_BRIEF_WAIT_S, _LONG_WAIT_S = 0.1, 3.0
#: The replay leaves room for the checkpoints that are kept, for this many others, and for the logs.
_OTHER_CHECKPOINTS, _LOG_BYTES = 4, 1 << 20


class State(NamedTuple):
    """The algorithm after a finished update. Nothing changes these tensors, so any thread may read them."""

    tensors: dict[str, torch.Tensor]
    progress: Progress


class Saver:
    def __init__(self, heartbeat: Heartbeat, spaces: Any, first: State) -> None:
        self._heartbeat, self._spaces = heartbeat, spaces
        self._recent = deque([first], _MOST_RECENT)
        self._peak: State | None = None
        self._peak_return: float | None = None
        self._terms: SaveTerms | None = None
        self._instructed_at = 0.0
        self._lock_file: IO[bytes] | None = None
        self._writing = threading.Lock()
        self.replays: ReplayKeeper | None = None

    def note(self, state: State, lag: int) -> None:
        """Take the state after an update, whose batch was collected `lag` updates before it."""
        score = state.progress.settled_return
        if SELF_PLAY_RATING in state.progress.infos and SELF_PLAY_RATING not in self._recent[-1].progress.infos:
            self._peak_return = None  # a return does not compare with a rating
        if self._peak_return is None or (score is not None and score > self._peak_return):
            # The returns were earned by the weights that collected the batch. The newest may have just diverged.
            self._peak = state if score is None else self._recent[max(-1 - lag, -len(self._recent))]
            self._peak_return = score
        if self.replays:
            self.replays.note(state.progress.steps)
        self._recent.append(state)

    def instruct(self, terms: SaveTerms) -> Fault | None:
        """Learn where and how to save. The first call also sets room aside for the closing checkpoint."""
        first = self._terms is None
        self._terms, self._instructed_at = terms, time.monotonic()
        if not first:
            return None
        threading.Thread(target=self._rescue, name="asyncrl-rescue", daemon=True).start()
        tensors = self._recent[-1].tensors.values()
        size = sum(tensor.nbytes + 512 for tensor in tensors) + len(terms.meta["config"]) + 50_000
        try:
            self._lock_file = (terms.run_dir / layout.LOCK).open("rb")
            reserve(self._folder() / checkpoints.RESERVE, 2 * size)  # for the last checkpoint and the best
        except OSError as error:
            return Fault("disk", "could not set room aside for its last checkpoint", f"{error.strerror}.")
        finally:
            if self.replays:
                self.replays.start(self._run_dir, (terms.keep + _OTHER_CHECKPOINTS) * size + _LOG_BYTES)
        return None

    def save(self, purpose: Purpose) -> tuple[Path, int] | Fault:
        """Returns the checkpoint's path and its steps."""
        assert self._terms is not None
        with self._writing:
            self._heartbeat.enter(Phase.SAVE)
            state = self._recent[-1]
            path = self._terms.run_dir / checkpoints.FOLDER
            if self.replays and purpose != "candidate":
                self.replays.flush()
            try:
                folder = self._folder()
                path = checkpoints.path_for(folder, state.progress.steps, requested=purpose == "requested")
                if purpose == "candidate":
                    path = folder / checkpoints.CANDIDATE
                self._write(path, state, {}, purpose)
                if purpose != "candidate":
                    checkpoints.prune(folder, self._terms.keep)
                    self._write_peak(folder, purpose)
            except OSError as error:
                return Fault("disk", "could not write a checkpoint", f"{error.strerror}: {path}")
            if purpose != "candidate":
                self._await_replays(state.progress.steps, purpose)
            return path, state.progress.steps

    def _await_replays(self, steps: int, purpose: Purpose) -> None:
        wait_s = _BRIEF_WAIT_S if purpose == "periodic" else _LONG_WAIT_S
        if self.replays and not self.replays.checkpointed(steps, wait_s) and purpose == "closing":
            detail, outcome = f"the disk took over {wait_s:g} s.", "A resume will lack its newest steps."
            self.replays.warn("ended before its replay was saved", detail, outcome, advice="")

    def _write_peak(self, folder: Path, purpose: Purpose) -> None:
        if (peak := self._peak) is not None:
            with contextlib.suppress(OSError):  # it stays in memory for the next save, and the disk's state is reported
                self._write(folder / checkpoints.PEAK, peak, {"training_return": self._peak_return}, purpose)
                self._peak = None

    def _write(self, path: Path, state: State, score: dict[str, Any], purpose: Purpose) -> None:
        assert self._terms is not None
        torch.save({key: tensor.cpu() for key, tensor in state.tensors.items()}, content := io.BytesIO())
        meta = {**self._terms.meta, **score, "spaces": self._spaces, "progress": asdict(state.progress)}
        meta["elapsed_s"] += time.monotonic() - self._instructed_at
        # On a full disk, write over a file that can be spared. If it were deleted, others could take its room.
        rooms: list[Path | None] = [None]
        if purpose == "closing":
            rooms.append(path.with_name(checkpoints.RESERVE))
        if purpose == "closing" or (purpose != "candidate" and not score):
            rooms += reversed(checkpoints.prunable(path.parent)[1:])
        for room in rooms:
            try:
                self._write_over(Checkpoint(path, meta, content.getvalue()), room)
                return
            except OSError as error:
                if not is_full_disk(error) or room == rooms[-1]:
                    raise

    def _write_over(self, checkpoint: Checkpoint, room: Path | None) -> None:
        """On a full disk, the saved replay gives way. Only once, as another program may take all that it frees."""
        try:
            checkpoint.write(room)
        except OSError as error:
            size = _OTHER_CHECKPOINTS * len(checkpoint.state) + _LOG_BYTES
            if room or not (is_full_disk(error) and self.replays and self.replays.give_way(size)):
                raise
            checkpoint.write()

    def _run_dir(self) -> Path:
        assert self._terms is not None
        return current_path(self._terms.run_dir, self._lock_file) if self._lock_file else self._terms.run_dir

    def _folder(self) -> Path:
        (folder := self._run_dir() / checkpoints.FOLDER).mkdir(parents=True, exist_ok=True)
        return folder

    def _rescue(self) -> None:
        """Write the closing checkpoint when the run is stopping and the update in hand does not give way."""
        waited, saved = False, None
        while True:
            time.sleep(_POLL_S)
            stuck = bool(self._heartbeat.cells[INTERRUPT]) and self._heartbeat.read().phase == Phase.UPDATE
            if stuck and waited and saved is not self._recent[-1]:
                saved = self._recent[-1]
                self.save("closing")
                self._heartbeat.enter(Phase.UPDATE)
            waited = stuck
