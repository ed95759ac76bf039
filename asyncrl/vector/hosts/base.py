"""What each request does to one env. It is written as coroutines, which for plain envs never have to wait."""

import gc
import pickle
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from gymnasium.vector import AutoresetMode

from asyncrl.envs.build import Built
from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.local import LocalEnvs
from asyncrl.envs.messages import EnvRules, EnvWarning
from asyncrl.envs.recovery import Recovery
from asyncrl.envs.values import as_info
from asyncrl.errors import BadData, ConfigError, Fault, Phase
from asyncrl.process.framing import frame
from asyncrl.process.serve import notify
from asyncrl.vector import calls
from asyncrl.vector.buffers import Buffers, ObservationParts
from asyncrl.vector.hosts.recorder import Recorder
from asyncrl.vector.infos import packed, unpacked
from asyncrl.vector.messages import Call, Kind, Plan, Reply, Revival, Traits
from asyncrl.vector.pickling import dumps, portable


class Host(ABC):
    """An env is built only for a request, so every fault belongs to one. The user's thread decides what follows."""

    def __init__(self, local: LocalEnvs, plan: Plan, indices: range, buffers: Buffers, rules: EnvRules) -> None:
        self._local, self._heartbeat = local, local.heartbeat
        self._plan, self._indices, self._buffers, self._rules = plan, indices, buffers, rules
        self._resets_next = plan.mode == AutoresetMode.NEXT_STEP
        self._resets_at_once = plan.mode == AutoresetMode.SAME_STEP
        self._traits: Traits = pickle.loads(plan.probe.traits)
        self._traits_again: Traits = pickle.loads(plan.probe.traits)
        self._parts = ObservationParts(self._traits.observation_space)
        self._scratch = self._parts.spaces.new_rows(1)
        self._recovery = Recovery(local, len(indices), rules.restart_backoff_s, notify)
        self._inherited_steps = buffers.steps.copy()
        self._envs: dict[int, CheckedEnv] = {}
        #: The envs that have never been reset, each with the repeated calls that it could not take yet.
        self._unstarted: dict[int, list[Call]] = {}
        #: The envs whose next step is a reset.
        self._ended: set[int] = set()
        self._half_built: set[int] = set()
        self._questions: set[str] = set()
        self._recorder = Recorder(local, indices, buffers.obs, self._traits.action_space) if plan.recorded else None
        self._reply = Reply()
        self._warned_of: set[Any] = set()

    @abstractmethod
    def serve(self, line: socket.socket) -> None:
        """Answer requests until the line is closed."""

    def stop(self) -> None:  # noqa: B027
        """End any background work, before the envs are closed."""

    @abstractmethod
    async def _invoke(self, index: int, phase: Phase, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call the env's code under that phase's deadline."""

    @abstractmethod
    async def _create(self, index: int) -> Built: ...

    def adopt(self, index: int, built: Built) -> CheckedEnv:
        for name in ("observation_space", "action_space"):
            found, expected = getattr(built.env, name), getattr(self._traits, name)
            # A space of the user's own may define no equality, and then differs even from its copy.
            if found != expected and expected == getattr(self._traits_again, name):
                raise ConfigError(f"The {name} of env {index} is {found}, but that of env 0 is {expected}.")
        self._unstarted[index] = []
        if self._recorder:
            self._recorder.forget(index)
        self._envs[index] = env = CheckedEnv(built, index, None, self._parts.spaces)
        return env

    async def _perform(self, kind: Kind, index: int, argument: Any, revival: Revival | None) -> None:
        """Any request but a step. Returns with the result stored, or raises the env's fault."""
        env = self._envs.get(index) or await self._build(index, revival)
        if kind == "reset":
            reset = self._start if index in self._unstarted else self._call_reset
            self._keep_info(index, self._begin_episode(env, await reset(env, *pickle.loads(argument))))
            env.check_values(self._buffers.obs, index)
        elif kind == "call":
            if revival and revival.seed is not None and index in self._unstarted:
                await self._start(env, revival.seed, None)
            self._reply.answers[index] = await self._answer(env, pickle.loads(argument))

    async def _build(self, index: int, revival: Revival | None) -> CheckedEnv:
        if index in self._half_built:
            gc.collect()  # what is left of it may hold a port until it is collected
        self._half_built.add(index)
        env = self.adopt(index, await self._create(index))
        self._half_built.remove(index)
        self._recovery.down.pop(env.indices, None)
        for call in map(pickle.loads, revival.calls if revival else ()):
            try:
                await self._apply(env, call)
            except Exception:  # it may need an episode to act on
                self._unstarted[index].append(call)
        return env

    async def _start(self, env: CheckedEnv, seed: int | None, options: Any) -> Any:
        """An env's first reset. As in a run, calls that needed an episode are followed by another."""
        result = await self._call_reset(env, seed, options)
        for call in (too_early := self._unstarted.pop(env.index)):
            await self._apply(env, call)
        return await self._call_reset(env, seed, options) if too_early else result

    async def _call_reset(self, env: CheckedEnv, seed: int | None, options: Any) -> Any:
        if self._recorder:
            self._recorder.reset(env, seed, options)
        arguments = {} if options is None else {"options": options}
        return await self._invoke(env.index, Phase.RESET, env.env.reset, seed=seed, **arguments)

    async def _reset_by_itself(self, env: CheckedEnv) -> Any:
        if self._recorder:
            self._recorder.own_reset(env)
        return self._begin_episode(env, await self._invoke(env.index, Phase.RESET, env.env.reset))

    def _begin_episode(self, env: CheckedEnv, result: Any) -> Any:
        """Store the first observation of an episode, and return its info."""
        index = env.index
        self._ended.discard(index)
        env.accept_reset(result, self._buffers.obs, index)
        if self._parts.object_paths:
            self._keep_objects(env, result[0])
        return as_info(result[1])

    async def _end_episode(self, env: CheckedEnv, result: Any, terminated: bool) -> Any:
        """After a step that ended an episode. Returns the info that goes with the observation now stored."""
        index, buffers = env.index, self._buffers
        obs, truncated, info = result[0], result[3], env.info
        if not terminated:
            env.check_values(buffers.obs, index)
        buffers.terminated[index] = terminated
        buffers.truncated[index] = bool(truncated) or env.steps == env.built.step_limit
        buffers.episodes[index] += 1
        if self._resets_next:
            self._ended.add(index)
        if not self._resets_at_once:
            return info
        if terminated and not self._is_sound(env, obs):  # as in a run, the one before it stands in for it
            obs = self._parts.assemble([rows[index] for rows in buffers.obs] + self._parts.objects_in(obs))
        try:
            final = dumps((obs, dict(info)))
        except Exception:
            final = dumps((obs, portable(info, self._warn_of)))
        self._reply.finals[index] = final
        return await self._reset_by_itself(env)

    def _is_sound(self, env: CheckedEnv, obs: Any) -> bool:
        try:
            env.observations.write(obs, self._scratch, 0)
        except BadData:
            return False
        return not env.observations.first_non_finite(self._scratch)

    def _keep_info(self, index: int, info: Any) -> None:
        if info:
            self._reply.infos[index] = packed(info)

    def _keep_objects(self, env: CheckedEnv, obs: Any) -> None:
        try:
            self._reply.objects[env.index] = dumps(self._parts.objects_in(obs))
        except Exception as error:
            env.refuse(str(error) if isinstance(error, BadData) else f"the observation cannot be pickled: {error}")

    async def _apply(self, env: CheckedEnv, call: Call) -> Any:
        # A question such as `action_masks` may come at every step, and would crowd the journal.
        recorder = self._recorder if call.action in ("call", "set") else None
        is_question = not call.args and not call.kwargs and call.name in self._questions
        if recorder and not is_question:
            recorder.call(env, call)
        try:
            answer = await calls.apply(call, env.env, partial(self._invoke, env.index, Phase.CALL))
        except Exception:
            if recorder and is_question:
                recorder.call(env, call)
            raise
        if not answer.changes_env:
            self._questions.add(call.name)
        return answer

    async def _answer(self, env: CheckedEnv, call: Call) -> bytes:
        try:
            return dumps(await self._apply(env, call))
        except Exception as error:
            if call.vital:
                raise
            return calls.refusal(error, env.index)

    def _report(self, index: int, fault: Fault) -> None:
        self._envs.pop(index, None)
        self._ended.discard(index)
        if index in self._reply.finals:  # its step stands, and only the reset after it failed
            self._buffers.steps[index] += 1
        self._reply.infos.pop(index, None)
        self._reply.objects.pop(index, None)
        self._reply.failed.append(index)
        steps = int(self._buffers.steps[index] - self._inherited_steps[index])
        self._recovery.report(range(index, index + 1), fault, steps)

    def _take_reply(self) -> bytes:
        reply, self._reply = self._reply, Reply()
        try:
            has_arrays = dict in map(type, reply.infos.values())
            return frame((dumps if has_arrays else pickle.dumps)(reply.parts()))
        except Exception:
            reply.infos = {index: portable(unpacked(info), self._warn_of) for index, info in reply.infos.items()}
            return frame(dumps(reply.parts()))

    def _warn_of(self, key: Any) -> None:
        if key not in self._warned_of:
            self._warned_of.add(key)
            detail = f"the value under {key!r} cannot be pickled, so its repr() is returned in its place"
            notify(EnvWarning(Fault("bad_data", "got an info that cannot leave its process", detail)))
