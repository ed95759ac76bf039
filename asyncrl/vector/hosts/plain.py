"""Plain envs take their requests one after another."""

import contextlib
import pickle
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

from asyncrl.envs.build import Built
from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.local import run_at_once
from asyncrl.envs.observations import Observations
from asyncrl.errors import Phase
from asyncrl.process.framing import Unframer
from asyncrl.process.heartbeat import ENV, INTERRUPT, STEP, Interrupted
from asyncrl.vector.hosts.base import Host
from asyncrl.vector.hosts.waiting import Waiter
from asyncrl.vector.infos import packed
from asyncrl.vector.messages import Kind, Revival
from asyncrl.vector.pickling import unpack

_TICK_S = 0.05


class PlainHost(Host):
    def serve(self, line: socket.socket) -> None:
        #: The requests for envs that are down, until the pause before their next try is over.
        self._postponed: dict[int, tuple[Kind, Any, Revival | None]] = {}
        self._broken: dict[int, BaseException] = {}
        self._line, unframer = line, Unframer()
        self._all, self._all_rows = list(self._indices), slice(self._indices.start, self._indices.stop)
        self._all_obs = [leaf[self._all_rows] for leaf in self._buffers.obs]
        self._rewards: Any = self._buffers.rewards.data  # quicker than the array, for one number
        self._observations = Observations(self._parts.spaces)
        self._waiter = Waiter(line, self._plan, self._plan.groups.index(self._indices))
        line.setblocking(True)
        with contextlib.suppress(ConnectionError):
            while (data := self._receive()) != b"":
                for request in unframer.feed(data) if data else ():
                    self._heartbeat.proceed(Phase.LOOP)
                    kind, indices, arguments, revivals = pickle.loads(request)
                    if kind == "step":
                        self._step(indices or self._all, unpack(arguments))
                        self._send()
                    else:
                        self._postponed |= {
                            i: (kind, x, revivals.get(i)) for i, x in zip(indices, arguments, strict=True)
                        }
                if self._postponed:
                    self._perform_due()

    def _receive(self) -> bytes | None:
        """Sleep until a request comes. While one is postponed, return None after a moment."""
        if not self._postponed:
            self._heartbeat.enter(Phase.IDLE)
            return self._waiter.receive()
        self._heartbeat.proceed(Phase.LOOP)
        self._line.settimeout(_TICK_S)
        try:
            return self._line.recv(1 << 16)
        except TimeoutError:
            return None
        finally:
            self._line.settimeout(None)

    def _send(self) -> None:
        self._heartbeat.enter(Phase.LOOP)
        reply = self._take_reply()
        self._heartbeat.enter(Phase.IDLE)
        self._line.sendall(reply)
        # Only now that the others' results are safe: closing a broken env may hang, or cost the process.
        while self._broken:
            index, error = self._broken.popitem()
            self._recovery.discard(range(index, index + 1), error)

    def _perform_due(self) -> None:
        now, down = time.monotonic(), self._recovery.down
        due = [index for index in self._postponed if down.get(range(index, index + 1), 0.0) <= now]
        for index in due:
            self._heartbeat.proceed(Phase.LOOP)
            kind, argument, revival = self._postponed.pop(index)
            try:
                run_at_once(self._perform(kind, index, argument, revival))
            except BaseException as error:
                self._fail(index, error)
            else:
                self._reply.done.append(index)
        if due:
            self._send()

    def _step(self, indices: list[int], actions: Sequence[Any]) -> None:
        heartbeat, cells, buffers = self._heartbeat, self._heartbeat.cells, self._buffers
        envs, ended, obs, infos = self._envs, self._ended, buffers.obs, self._reply.infos
        rewards, has_objects = self._rewards, bool(self._parts.object_paths)
        rows = self._all_rows if indices is self._all else indices
        buffers.terminated[rows] = buffers.truncated[rows] = False
        if self._recorder:
            self._recorder.steps(indices, actions, ended)
        heartbeat.enter(Phase.STEP)
        for index, action in zip(indices, actions, strict=True):
            if cells[INTERRUPT]:
                raise Interrupted
            env = envs[index]
            try:
                if index in ended:
                    rewards[index] = 0.0
                    info = run_at_once(self._reset_by_itself(env))
                    heartbeat.enter(Phase.STEP)
                else:
                    cells[ENV] = index  # which also restarts the deadline
                    cells[STEP] = env.steps + 1
                    result = env.env.step(action)
                    rewards[index], terminated, truncated = env.accept_step(result, obs, index)
                    info = env.info
                    if has_objects:
                        self._keep_objects(env, result[0])
                    if terminated or truncated:
                        info = run_at_once(self._end_episode(env, result, terminated))
                        heartbeat.enter(Phase.STEP)
                if info:
                    infos[index] = packed(info)
            except BaseException as error:
                self._fail(index, error)
                heartbeat.enter(Phase.STEP)
        self._commit(indices, rows)

    def _commit(self, indices: list[int], rows: slice | list[int]) -> None:
        """Check the values of all the new observations at once, and count the steps that were sound."""
        buffers = self._buffers
        while True:
            if self._broken:
                rows = indices = [index for index in indices if index not in self._broken]
            obs = self._all_obs if rows is self._all_rows else [leaf[rows] for leaf in buffers.obs]
            if not (problem := self._observations.first_non_finite(obs)):
                break
            env = self._envs[indices[problem[0]]]
            self._heartbeat.enter(Phase.STEP if env.steps else Phase.RESET, env.index, env.steps)
            self._fail(env.index, env.bad_data(problem[1]))
        buffers.steps[rows] += 1
        self._reply.done += indices

    def _fail(self, index: int, error: BaseException) -> None:
        self._report(index, self._recovery.describe(error))
        self._broken[index] = error

    async def _invoke(self, index: int, phase: Phase, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._local.call(phase, index, function, *args, **kwargs)

    async def _create(self, index: int) -> Built:
        return self._local.build(index)

    async def _start(self, env: CheckedEnv, seed: int | None, options: Any) -> Any:
        with self._local.simulators.building(env.index):  # many an env starts its simulator only now
            return await super()._start(env, seed, options)
