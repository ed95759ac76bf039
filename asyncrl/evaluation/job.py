"""Who plays which episode of one evaluation, and when to give one up. Decisions only."""

from collections import defaultdict, deque
from pathlib import Path

from asyncrl.errors import Fault
from asyncrl.evaluation.messages import Episode
from asyncrl.storage.checkpoints import Checkpoint

#: How often something is tried. A hang takes a whole deadline, so it counts for several.
_TRIES, _TRIES_PER_HANG = 8, 3
#: Once so many episodes have failed and none has finished, each of the others is tried only twice.
_HOPELESS = 2


class Job:
    """Episodes and players go by their numbers. An episode's number decides its seed, whoever plays it."""

    def __init__(
        self, checkpoint: Checkpoint, count: int, players: int, *, sample: bool = False, video: Path | None = None
    ) -> None:
        self.checkpoint, self.sample = checkpoint, sample
        self._count, self._video, self._filmed = count, video, 0
        self._pending = deque(range(count))
        self._players = set(range(players))
        self._cuts: defaultdict[int, list[Fault]] = defaultdict(list)
        self._false_starts: defaultdict[int, list[Fault]] = defaultdict(list)
        self.finished: dict[int, Episode] = {}
        #: The first fault of each episode that could not be finished.
        self.failed: dict[int, Fault] = {}

    @property
    def done(self) -> bool:
        return len(self.finished) + len(self.failed) == self._count

    def has_work_for(self, player: int) -> bool:
        return bool(self._pending) and player in self._players

    def take(self, player: int) -> int | None:
        """The next episode, for a player whose env and policy are ready."""
        self._false_starts.pop(player, None)
        return self._pending.popleft() if self._pending else None

    def video_of(self, episode: int) -> Path | None:
        return self._video if episode == self._filmed else None

    def note_cut(self, episode: int, fault: Fault) -> bool:
        """A fault cut this episode. Returns whether it is tried again."""
        faults = self._cuts[episode]
        faults.append(fault)
        hopeless = len(self.failed) >= _HOPELESS and not self.finished and len(faults) > 1
        if again := _may_try_again(faults) and not hopeless:
            self._pending.appendleft(episode)
        else:
            self.failed[episode] = faults[0]
            if episode == self._filmed and self._pending:
                self._filmed = self._pending[0]
        return again

    def note_false_start(self, player: int, fault: Fault) -> bool:
        """A player could not get ready. Returns whether it tries again; if not, its share falls to the others."""
        faults = self._false_starts[player]
        faults.append(fault)
        if not (again := _may_try_again(faults)):
            self._players.discard(player)
        while self._pending and not self._players:
            episode = self._pending.popleft()
            self.failed[episode] = (self._cuts[episode] or faults)[0]
        return again

    def false_starts(self, player: int) -> int:
        return len(self._false_starts[player])


def _may_try_again(faults: list[Fault]) -> bool:
    spent = sum(_TRIES_PER_HANG if fault.kind == "hang" else 1 for fault in faults)
    return spent < _TRIES and faults[-1].kind != "config"
