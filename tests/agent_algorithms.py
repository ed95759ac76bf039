"""A PPO that writes down each transition that it is given, for the envs in agent_envs.py."""

import sys
from pathlib import Path

import torch

from asyncrl.algorithms.ppo import PPO
from asyncrl.rollout.data import final_rows

sys.path.append(str(Path(__file__).parents[1]))
from tests.agent_envs import note

ENDINGS = {(False, False): None, (True, False): "terminated", (False, True): "truncated"}


class Witness(PPO):
    def update(self, rollout, steps):
        batch = rollout.map(torch.Tensor.numpy)
        names = [leaf.path[0] if leaf.path else "observation" for leaf in self.spaces.observation.leaves]
        finals, rows = final_rows(batch.truncated), []
        for column in range(len(batch.envs)):
            for t in range(len(batch.rewards)):
                at = t, column
                after = [x[finals[at]] for x in batch.final_obs] if batch.truncated[at] else None
                after = after or [x[t + 1, column] for x in batch.obs]
                rows.append(
                    {
                        "before": {name: x[at].tolist() for name, x in zip(names, batch.obs, strict=False)},
                        "after": {name: x.tolist() for name, x in zip(names, after, strict=False)},
                        "action": float(batch.actions[at][0]),
                        "reward": float(batch.rewards[at]),
                        "ending": ENDINGS[bool(batch.terminated[at]), bool(batch.truncated[at])],
                        "return": float(batch.episode_returns[at]),
                        "length": int(batch.episode_lengths[at]),
                        "memory": float(abs(batch.state[column]).sum()) if t == 0 else None,
                    }
                )
        note("learned", rows)
        return super().update(rollout, steps)
