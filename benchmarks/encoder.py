"""A `model.encoder` such as a user would write."""

from torch import nn


def small(space):
    return nn.Sequential(nn.Linear(space.shape[0], 32), nn.ReLU())
