"""Write small runs with the asyncrl that is installed, and note what their policies do.

    python -m tests.stored.write tests/stored/format-N.zip

Run it once for each release that changes a format. It uses the documented interface only.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import asyncrl


class Nested(gymnasium.Env):
    """Every kind of field but a picture, with a mask."""

    observation_space = spaces.Dict(
        far=spaces.Box(1000, 1100, (2,), np.float64),
        pair=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 9, (4, 4, 1), np.uint8)]),
        order=spaces.Text(8, charset="ab "),
    )
    action_space = spaces.Dict(pick=spaces.Discrete(3), push=spaces.Box(-1000, 1000, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe()

    def step(self, action):
        self.steps += 1
        reward = float(action["pick"] == self.cue) - abs(float(action["push"][0])) / 1000
        obs, info = self.observe()
        return obs, reward, self.steps == 6, False, info

    def observe(self):
        random = self.np_random
        self.cue = int(random.integers(3))
        pair = self.cue, random.integers(10, size=(4, 4, 1), dtype=np.uint8)
        obs = {"far": random.uniform(1000, 1100, 2), "pair": pair, "order": "a b"[: 1 + self.cue]}
        return obs, {"action_mask": np.roll([1, 1, 0], random.integers(3))}


RUNS = {
    "ppo": ("CartPole-v1", {"algo": {"name": "ppo"}, "eval": {"every_steps": 1024, "episodes": 2}}),
    "impala": ("Pendulum-v1", {"algo": {"name": "impala"}}),
    "a2c": ("CartPole-v1", {"algo": {"name": "a2c"}}),
    "dqn": ("CartPole-v1", {"algo": {"name": "dqn"}}),
    "sac": ("Pendulum-v1", {"algo": {"name": "sac", "replay_ratio": 0.1}}),
    "memory": ("CartPole-v1", {"model": {"memory": "lstm", "memory_size": 4, "feed_previous": True}}),
    "nested": ("tests.stored.write:Nested", {}),
}
STEPS = 2048


def actions(name, folder):
    """What the policy does with the observations and rewards of 40 seeded random steps."""
    target, policy = RUNS[name][0], asyncrl.load_policy(folder)
    env = Nested() if ":" in target else gymnasium.make(target)
    env.action_space.seed(0)
    (obs, info), reward, found = env.reset(seed=0), 0.0, []
    for _ in range(40):
        action = policy.act(obs, info.get("action_mask"), reward=reward)
        found.append(spaces.flatten(env.action_space, action).tolist())
        obs, reward, terminated, truncated, info = env.step(env.action_space.sample())
        if terminated or truncated:
            (obs, info), reward = env.reset(), 0.0
            policy.reset()
    return found


def main(archive):
    with tempfile.TemporaryDirectory() as root:
        for name, (target, settings) in RUNS.items():
            folder, model = Path(root, name), {"hidden": [8], **settings.get("model", {})}
            settings = {**settings, "model": model, "env": {"count": 2}, "total_steps": STEPS}
            settings["algo"] = {"rollout_steps": 64, **settings.get("algo", {})}
            asyncrl.train(target, dir=folder, seed=1, deterministic=True, progress=False, **settings)
            expected = {"actions": actions(name, folder), "returns": asyncrl.evaluate(folder, episodes=3)["returns"]}
            Path(root, f"{name}.json").write_text(json.dumps(expected))
            for path in (folder / "summary.json", folder / "events.jsonl"):
                path.write_text(path.read_text().replace(root, "runs"))
        shutil.make_archive(str(archive.with_suffix("")), "zip", root)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
