"""The data that workers, the inference server and the learner share."""

from asyncrl.rollout.data import Rollout, Shapes

__all__ = ["Rollout", "Shapes"]
