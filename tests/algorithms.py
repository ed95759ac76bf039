"""Variants of PPO that watch or disturb the learner from inside."""

import ctypes
import os
import sys
import time
from pathlib import Path

import torch

from asyncrl.algorithms.ppo import PPO

sys.path.append(str(Path(__file__).parents[1]))
from tests.counting import Audit


class Audited(PPO):
    def setup(self):
        super().setup()
        self.audit = Audit()

    def update(self, rollout, steps):
        self.audit(rollout.map(torch.Tensor.numpy))
        counts = {"audited": self.audit.steps, "unseen": self.audit.unseen, "cuts": self.audit.cuts, "steps": -1}
        return {**super().update(rollout, steps), **counts, "hit_rate": (rollout.rewards >= 1).float().mean()}


class Disturbed(Audited):
    """Misbehaves in the way that a file named learner-HOW in the working directory says. `-always` keeps the file."""

    _poisoned = False

    def update(self, rollout, steps):
        self._poisoned = self._told("nan")
        if self._told("hang"):
            ctypes.PyDLL(None).sleep(1000)  # native code that holds the GIL
        if self._told("slow"):
            time.sleep(1000)  # as a long torch call does, it leaves the GIL to other threads
        if self._told("segfault"):
            ctypes.string_at(0)
        if self._told("raise"):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
        return super().update(rollout, steps)

    def _loss(self, *args):
        loss, terms = super()._loss(*args)
        return loss * float("nan") if self._poisoned else loss, terms

    def _told(self, how):
        try:
            os.remove(f"learner-{how}")  # noqa: PTH107
        except FileNotFoundError:
            return Path(f"learner-{how}-always").exists()
        return True
