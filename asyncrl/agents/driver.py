"""The loop for plain envs with several agents: one call to each policy, then one step of each env."""

from collections.abc import Callable

import numpy as np

from asyncrl.agents.game import Game
from asyncrl.agents.streams import AgentStreams, RunningGame
from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.drivers.base import Driver
from asyncrl.envs.drivers.plain import PlainDriver
from asyncrl.envs.journal import Fingerprint
from asyncrl.errors import Phase
from asyncrl.rollout.data import Array


class AgentsDriver(Driver):
    """Mixed into the driver for a kind of env, which builds, calls and closes the envs."""

    def start(self, first: tuple[CheckedEnv, list[Array]] | None) -> None:
        #: The envs that are up, by position.
        self._games: dict[int, RunningGame] = {}
        super().start(first)  # type: ignore[safe-super]

    def attach_streams(self, streams: AgentStreams, *, lockstep: bool) -> None:
        self._streams, self._lockstep, self._attached = streams, lockstep, True

    def _adopt(self, env: CheckedEnv, first_obs: list[Array]) -> None:
        env.require(self._spaces)
        assert isinstance(env, Game)
        position = env.index - self._indices.start
        raw = np.zeros((1, len(self._spaces.choices) + self._spaces.continuous), np.float32)
        self._games[position] = RunningGame(env, position, Fingerprint(first_obs), raw)
        self._up[position] = True

    def _went_down(self, envs: range) -> None:
        self._up[position := envs.start - self._indices.start] = False
        if (env := self._games.pop(position, None)) and self._attached:
            self._streams.drop(env)

    def _steps_taken(self, envs: range) -> int:
        return self._streams.steps_taken[envs.start - self._indices.start] if self._attached else 0

    def _finish_move(self, env: RunningGame) -> None:
        """A script is the user's code, so call this under the step's deadline. Its error is the env's fault."""
        self._streams.ask_players(env)
        self._journal.record(slice(env.position, env.position + 1), env.raw, env.fingerprint())


class PlainAgentsDriver(AgentsDriver, PlainDriver):
    def fill(self) -> None:
        while self._streams.hand_in():
            self._rebuild_due()
            if not self._games:
                self._recovery.wait()
                continue
            for env in [env for env in self._games.values() if not env.begun]:
                self._guarded(env, self._begin)
            self._heartbeat.proceed(Phase.POLICY)
            self._streams.act(self._games.values())
            for env in list(self._games.values()):
                self._guarded(env, self._move)

    def _begin(self, env: RunningGame) -> None:
        self._heartbeat.enter(Phase.RESET, env.game.index)
        self._streams.begin(env)

    def _move(self, env: RunningGame) -> None:
        game = env.game
        self._heartbeat.enter(Phase.STEP, game.index, game.steps + 1)
        self._finish_move(env)
        game.accept_step(game.env.step(env.actions), game.rows, 0)
        self._streams.commit(env)
        if not game.acting:
            self._journal.mark(game.index, game.innermost)
            self._heartbeat.enter(Phase.RESET, game.index)
            game.accept_reset(game.env.reset(seed=None), game.rows, 0)

    def _guarded(self, env: RunningGame, work: Callable[[RunningGame], None]) -> None:
        """Whatever the env raises costs that env alone."""
        try:
            work(env)
        except BaseException as error:
            self._recovery.discard(self._report(env.game.indices, error), error)
