"""The speed workloads. Both trainers get the same env, networks, batch, epochs, minibatch and replay ratio."""

from dataclasses import dataclass, field
from typing import Any

import gymnasium

from asyncrl import references
from benchmarks.envs import MEAN_WAIT_S


@dataclass(frozen=True)
class Workload:
    """`ours` are asyncrl's settings and `peer` the arguments of the peer's class, `peer_class`."""

    env: str
    envs: int
    ours: dict[str, Any]
    peer: dict[str, Any] = field(default_factory=dict)
    peer_class: str | None = "PPO"
    #: The mean time that a step waits, if that and not the CPU is its limit.
    wait_s: float = 0.0
    #: Whether a long run compiles its gradient step, and is the faster for it.
    compiles: bool = True
    #: Whether SBX has the same algorithm and networks.
    in_sbx: bool = False

    def make(self) -> gymnasium.Env:
        if self.env.startswith("ALE/"):
            import ale_py  # noqa: F401

            frames = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(self.env, frameskip=1))
            return gymnasium.wrappers.FrameStackObservation(frames, 4)
        return references.load(self.env)() if ":" in self.env else gymnasium.make(self.env)

    def words(self) -> list[str]:
        return [self.env, f"env.count={self.envs}", *(f"{key}={value}" for key, value in self.ours.items())]


def ppo(env: str, envs: int, steps: int, epochs: int, minibatch: int, ours=(), peer=(), **rest: Any) -> Workload:
    ours = {"algo.rollout_steps": steps, "algo.epochs": epochs, "algo.minibatch_size": minibatch, **dict(ours)}
    return Workload(
        env, envs, ours, {"n_steps": steps, "n_epochs": epochs, "batch_size": minibatch, **dict(peer)}, **rest
    )


_LSTM = {"model.memory": "lstm", "model.memory_size": 256}
_SHARED_LSTM = {"policy": "MlpLstmPolicy", "policy_kwargs": {"shared_lstm": True, "enable_critic_lstm": False}}
_REPLAY = {"algo.effort": "low", "algo.learning_starts": 100, "algo.n_steps": 1}
_SAC = {"algo.name": "sac", "model.hidden": [256, 256], "algo.replay_ratio": 1, **_REPLAY}
_SAME_LAYERS = {"policy_kwargs": {"net_arch": [64, 64]}}
WORKLOADS = {
    "cartpole": ppo("CartPole-v1", 64, 64, 4, 1024, peer=_SAME_LAYERS, in_sbx=True),
    "halfcheetah": ppo("HalfCheetah-v5", 16, 256, 4, 512, peer=_SAME_LAYERS, in_sbx=True),
    "halfcheetah-small": ppo("HalfCheetah-v5", 8, 256, 10, 64),
    "pong": ppo("ALE/Pong-v5", 8, 128, 4, 256, {"model.hidden": []}, {"policy": "CnnPolicy"}, compiles=False),
    "pong-wide": ppo("ALE/Pong-v5", 128, 32, 4, 512, {"model.hidden": []}, {"policy": "CnnPolicy"}, compiles=False),
    "slow": ppo("benchmarks.envs:SlowCartPole", 32, 64, 4, 512, wait_s=MEAN_WAIT_S, compiles=False),
    "slow-even": ppo("benchmarks.envs:EvenCartPole", 32, 64, 4, 512, wait_s=MEAN_WAIT_S, compiles=False),
    "coroutine": ppo(
        "benchmarks.envs:CoroutineCartPole", 1024, 16, 4, 1024, peer_class=None, wait_s=MEAN_WAIT_S, compiles=False
    ),
    "cartpole-vector": ppo("CartPole-v1", 64, 64, 4, 1024, {"env.vector": True}, peer_class=None),
    # These three have the peer's defaults.
    "recurrent": ppo("CartPole-v1", 1, 128, 10, 128, _LSTM, _SHARED_LSTM, peer_class="RecurrentPPO", compiles=False),
    "dqn": Workload(
        "CartPole-v1",
        1,
        {"algo.name": "dqn", "algo.minibatch_size": 32, "algo.replay_ratio": 0.25, **_REPLAY},
        {},
        "DQN",
    ),
    "sac": Workload("Pendulum-v1", 1, _SAC, {}, "SAC", in_sbx=True),
    "sac-16": Workload("Pendulum-v1", 16, _SAC, {"gradient_steps": 16}, "SAC", in_sbx=True),
}


def steady_rate(marks: list[tuple[float, int]]) -> float:
    """Steps per second from (time, steps) after each update, leaving out the first fifth as warm-up."""
    (start, before), (end, after) = marks[max(1, len(marks) // 5)], marks[-1]
    return (after - before) / (end - start)
