"""How far a run has come. The learner counts it, so a checkpoint's counters always match its weights."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

RECENT_EPISODES = 100
_ENOUGH_EPISODES = 20
#: With several agents, `infos` also holds each one's returns, under this and its name, and the rating of self-play.
AGENT_RETURN, SELF_PLAY_RATING = "return/", "rating"


@dataclass
class Progress:
    steps: int = 0
    updates: int = 0
    episodes: int = 0
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    every_env_finished: bool = False
    #: The recent episodes' values of each metric that comes from `info`.
    infos: dict[str, list[float]] = field(default_factory=dict)

    def add_episodes(self, returns: list[float], lengths: list[int]) -> None:
        self.episodes += len(returns)
        self.returns = (self.returns + returns)[-RECENT_EPISODES:]
        self.lengths = (self.lengths + lengths)[-RECENT_EPISODES:]

    def add_infos(self, values_by_metric: dict[str, list[float]]) -> None:
        recent = {
            metric: (self.infos.get(metric, []) + values)[-RECENT_EPISODES:]
            for metric, values in values_by_metric.items()
        }
        self.infos = self.infos | recent

    @classmethod
    def read(cls, meta: dict[str, Any]) -> Progress:
        """From a checkpoint's record. Format 1 names an `info` value by its bare key."""
        progress = cls(**meta["progress"])
        if meta["format"] == 1:
            progress.infos = {f"info/{key}": values for key, values in progress.infos.items()}
        return progress

    @property
    def return_mean(self) -> float | None:
        """With several agents, the mean over them."""
        if by_agent := [fmean(values) for name, values in self.infos.items() if name.startswith(AGENT_RETURN)]:
            return fmean(by_agent)
        return fmean(self.returns) if self.returns else None

    @property
    def settled_return(self) -> float | None:
        """`return_mean`, once it is not just the luck of a few episodes, or of the short ones that end first.

        In self-play, where the return shows no progress, it is the rating.
        """
        if rating := self.infos.get(SELF_PLAY_RATING):
            return rating[-1]
        return self.return_mean if self.every_env_finished and len(self.returns) >= _ENOUGH_EPISODES else None

    def without_scores(self) -> Progress:
        return Progress(self.steps, self.updates, self.episodes)

    @property
    def length_mean(self) -> float | None:
        return fmean(self.lengths) if self.lengths else None
