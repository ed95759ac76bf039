"""What the supervisor can ask of a worker, in the order in which it does."""

import time

from asyncrl.envs.build import Built
from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.layers import layers
from asyncrl.envs.local import EnvService
from asyncrl.envs.messages import EnvRules, StepTiming
from asyncrl.envs.probe import RandomPlay
from asyncrl.errors import Phase
from asyncrl.process.system import Segment
from asyncrl.vector.buffers import Buffers, ObservationParts
from asyncrl.vector.hosts.base import Host
from asyncrl.vector.hosts.plain import PlainHost
from asyncrl.vector.messages import Plan, Probe, Traits, class_name
from asyncrl.vector.pickling import by_value

_TIMED_STEPS, _TIMED_S = 4, 0.1


class VectorWorker(EnvService):
    _first: Built | None = None
    _host: Host | None = None

    def probe(self) -> Probe:
        """Build env 0, to find out what it is like."""
        started = time.monotonic()
        self._first = built = self.envs.build(0)
        env = built.env
        names = frozenset(class_name(kind) for layer in layers(env) for kind in type(layer).__mro__)
        metadata, render_mode = dict(getattr(env, "metadata", {})), getattr(env, "render_mode", None)
        traits = Traits(env.observation_space, env.action_space, metadata, render_mode, names)
        arrays = ObservationParts(env.observation_space).spaces.obs_specs
        return Probe(by_value(traits), arrays, built.coroutine, time.monotonic() - started)

    def time_first(self) -> StepTiming | None:
        """Time a few random steps of that env, and close it: the user's env 0 must have seen no call but theirs."""
        built, self._first, local = self._first, None, self.envs
        assert built is not None
        try:
            with local.simulators.building(0):
                result = local.call(Phase.RESET, 0, built.env.reset, seed=local.seed_for(0))
            env = CheckedEnv(built, 0, result)
            local.allot(env.indices, len(env.spaces.choices) + env.spaces.continuous)
            env.accept_reset(result, rows := env.spaces.new_rows(1), 0)
            play = RandomPlay(local, env, rows, 0)
            while not play.step()[1] and len(play.wall_s) < _TIMED_STEPS and sum(play.wall_s) < _TIMED_S:
                pass
            return play.timing()
        except Exception:  # it may need options, or actions that we cannot make up; a real fault will show again
            return None
        finally:
            local.discard(0)

    def serve(self, segment: Segment, plan: Plan, indices: range, rules: EnvRules) -> None:
        """Answer the user's thread, until the supervisor shuts the line."""
        kind: type[Host] = PlainHost
        if plan.probe.coroutine:
            from asyncrl.vector.hosts.coroutine import CoroutineHost  # asyncio is slow to import

            kind = CoroutineHost
        host = kind(self.envs, plan, indices, Buffers(plan, segment.map()), rules)
        if self._first:
            host.adopt(0, self._first)
        self._host, self._first = host, None
        host.serve(self.direct)

    def close(self) -> None:
        host, self._host = self._host, None
        if host is not None:
            host.stop()
        super().close()
