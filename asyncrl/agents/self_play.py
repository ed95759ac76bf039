"""Self-play: which games a worker plays against an earlier version, and the rating that follows from them."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from asyncrl.agents.policies import Policies
from asyncrl.rollout.weights import WeightBoard
from asyncrl.rollout.writer import Acting

#: How many earlier versions are kept.
POOL_SIZE = 16
#: Among a snapshot's weights: its rating when it was taken.
RATING = "rating"
#: After an episode's `info` values come so many more: the opponent's rating and the score, or NaN for no rated game.
RESULT_SIZE = 2
_NO_RESULT = [math.nan] * RESULT_SIZE
_GAMES_TO_JUDGE = 8
_GAMES_PER_ENV = 4
_FIRST_STEP, _LEAST_STEP = 32.0, 2.0


def score(returns: Mapping[int, float], side: Sequence[int]) -> float:
    """1 if the side's mean return is above that of the other agents, 0 if it is below, and otherwise a half."""
    ours = fmean([returns.get(agent, 0.0) for agent in side])
    theirs = fmean([total for agent, total in returns.items() if agent not in side] or [0.0])
    return 0.5 if math.isclose(ours, theirs, abs_tol=1e-9) else float(ours > theirs)


def rated(rating: float, games: int, opponent: float, result: float) -> float:
    """Elo's update after one more game. Its step shrinks with the `games` so far, and the opponent's rating stays."""
    expected = 1 / (1 + 10 ** ((opponent - rating) / 400))
    return rating + max(_LEAST_STEP, _FIRST_STEP / math.sqrt(1 + games / 8)) * (result - expected)


@dataclass(eq=False)
class Opponent:
    """An actor for each policy. `become` makes them play as the snapshot at that place in the pool."""

    actors: Sequence[Acting]
    become: Callable[[int], object]
    #: The place and the version of its snapshot.
    place: int = 0
    version: int = 0
    rating: float = 0.0
    begun: float = math.inf
    playing: set[Match] = field(default_factory=set)


@dataclass(frozen=True, eq=False)
class Match:
    """A game in which `side` learns, and `opponent` acts for the other agents."""

    opponent: Opponent
    side: list[int]


class Matchmaker:
    """A worker holds two opponents, to keep its calls to the networks few. New games are against one of them, while
    those against the other finish. Then that one takes another snapshot, drawn evenly from the pool.
    """

    def __init__(
        self, policies: Policies, pool: list[WeightBoard], new_opponent: Callable[[], Opponent], envs: int, seed: int
    ) -> None:
        self._policies, self._pool = policies, pool
        self._random, self._turn = np.random.default_rng(seed), _GAMES_PER_ENV * envs
        self._share = policies.self_play
        self._unjudged = _GAMES_TO_JUDGE if policies.only_if_zero_sum else 0
        self._opponents = [new_opponent(), new_opponent()] if self._share else []
        self._results: deque[list[float]] = deque(maxlen=1000)

    def begin(self) -> Match | None:
        """None is a game in which all agents learn."""
        if not self._share or self._unjudged or self._random.random() >= self._share:
            return None
        if not (places := [place for place, board in enumerate(self._pool) if board.latest]):
            return None
        if self._opponents[0].begun >= self._turn and not self._opponents[1].playing:
            self._opponents.reverse()
            self._load(self._opponents[0], places[self._random.integers(len(places))])
        opponent, sides = self._opponents[0], self._policies.sides
        opponent.begun += 1
        opponent.playing.add(match := Match(opponent, sides[self._random.integers(len(sides))]))
        return match

    def end(self, match: Match | None, returns: Mapping[int, float] | None) -> None:
        """There are no `returns` if a fault cut the game."""
        if match:
            opponent = match.opponent
            opponent.playing.discard(match)
            # The inference server follows a place in the pool, where another snapshot may have come meanwhile.
            if returns and self._pool[opponent.place].latest == opponent.version:
                self._results.append([opponent.rating, score(returns, match.side)])
        elif self._unjudged and returns and any(returns.values()):
            self._unjudged -= 1
            if abs(sum(returns.values())) > 1e-6 * max(map(abs, returns.values())):
                self._share = 0.0

    def take_result(self) -> list[float]:
        """Results travel to the learner with the episodes that end next, one with each."""
        return self._results.popleft() if self._results else _NO_RESULT

    def _load(self, opponent: Opponent, place: int) -> None:
        def read_rating(weights: Mapping[str, np.ndarray]) -> None:
            opponent.rating = float(weights[RATING][0])

        opponent.place, opponent.version, opponent.begun = place, self._pool[place].read(read_rating), 0
        opponent.become(place)
