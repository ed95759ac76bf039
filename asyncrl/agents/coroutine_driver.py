"""The loop for coroutine envs with several agents: each game advances at its own pace."""

from asyncrl.agents.driver import AgentsDriver
from asyncrl.envs.drivers.coroutine import CoroutineDriver
from asyncrl.envs.drivers.env_task import EnvTask
from asyncrl.errors import Phase


class CoroutineAgentsDriver(AgentsDriver, CoroutineDriver):
    def fill(self) -> None:
        self._collecting.set()
        self._loop.call_soon(self._serve)
        self._run_until(lambda: not self._streams.room)

    async def _play(self, task: EnvTask) -> None:
        env = self._games[task.position]
        game = env.game
        while True:
            if not env.begun:
                await task.call(Phase.RESET, self._streams.begin, env)
            await self._ask(task)
            task.has_action = False
            task.step = game.steps + 1
            await task.call(Phase.STEP, self._finish_move, env)
            game.accept_step(await task.call(Phase.STEP, game.env.step, env.actions), game.rows, 0)
            self._streams.commit(env)
            if not game.acting:
                self._journal.mark(game.index, game.innermost)
                game.accept_reset(await task.call(Phase.RESET, game.env.reset, seed=None), game.rows, 0)

    def _serve(self) -> None:
        """Hand in full columns, and give out actions to the envs that have asked."""
        self._ready += [task for task in self._asking if not task.action.done()]
        self._asking = []
        try:
            if self._holding:
                self._wake.set()
            elif self._streams.room and not (self._lockstep and len(self._ready) < len(self._tasks)):
                if self._streams.hand_in():
                    self._give_actions()
                else:
                    self._wake.set()
        except BaseException as error:
            self._fail_worker(error)

    def _actions_for(self, ready: list[EnvTask]) -> list[None]:
        """They are left in each game's `actions`."""
        self._streams.act(self._games[position] for position in sorted(task.position for task in ready))
        return [None] * len(ready)
