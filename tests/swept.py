"""An env for sweeps, and run directories that are written with no training."""

import json
import os
import socket
import time
from pathlib import Path

import gymnasium
from gymnasium import spaces


class Paying(gymnasium.Env):
    """Each episode is one step that pays `pay` and some noise. It holds its `env_index` as a licence."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, env_index, pay=1.0, delay_s=0.0, password=""):
        assert pay >= 0, "the simulator takes no debts"
        self.pay, self.delay_s = pay, delay_s
        self.licence = socket.socket(socket.AF_UNIX)
        self.licence.bind(f"\0{os.environ.get('ASYNCRL_TEST_TAG')}-{env_index}")  # it fails if the index is in use
        Path(f"index-{env_index}").touch()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        time.sleep(self.delay_s)
        return 0, self.pay + self.np_random.uniform(0, 0.1), True, False, {}

    def close(self):
        self.licence.close()


def write_run(folder, returns, state="finished", events=(), **settings):
    """A run with an update every 100 steps for each of `returns`. `settings` are by dotted key."""
    from asyncrl.config.sources import from_keywords
    from asyncrl.config.stored import to_yaml
    from asyncrl.config.validate import validate

    (folder := Path(folder)).mkdir(parents=True)
    config = validate(from_keywords({"env.id": "CartPole-v1", **settings}))
    (folder / "config.yaml").write_text(to_yaml(config, with_secrets=True))
    (folder / "run.json").write_text(json.dumps({"format": 2, "invocation": 0, "chosen": {}, "given": [*settings]}))
    row = {"steps": 0, "return_mean": None}
    with (folder / "metrics.jsonl").open("w") as file:
        for update, value in enumerate(returns, 1):
            row = {"steps": 100 * update, "elapsed_s": update / 2, "steps_per_s": 200, "return_mean": value}
            print(json.dumps({**row, "entropy": 1 / update}), file=file)
    (folder / "events.jsonl").write_text("".join(json.dumps({"time": 1.0, **event}) + "\n" for event in events))
    status = {**row, "state": state, "reason": "total_steps", "total_steps": config.total_steps, "dir": str(folder)}
    (folder / "summary.json").write_text(json.dumps({**status, "workers": [], "learner": {}, "faults": []}))
    return folder
