"""The user's code gets the fast path only where replaying it is sure to be right."""

import pytest
import torch
from gymnasium import spaces
from torch import nn

from asyncrl.algorithms.ppo import PPO
from asyncrl.learner.fast.stepper import Stepper, wants_stepper
from asyncrl.models.replayable import is_replayable
from tests.harness import ROOT
from tests.test_algorithms import build
from tests.test_compile import ALGORITHMS, MIXED, NUMBERS, first_step
from tests.test_tape import assert_acts_alike


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x


class Promised(Doubling):
    replayable = True


class Heir(Promised):
    pass


class PromisedPPO(PPO):
    replayable = True


def hooked():
    layer = nn.ReLU()
    layer.register_forward_hook(lambda *_: None)
    return layer


def patched():
    layer = nn.ReLU()
    layer.forward = torch.tanh
    return layer


@pytest.mark.parametrize(("algo", "action_space"), ALGORITHMS)
def test_all_that_is_built_in_is_replayable(algo, action_space):
    assert is_replayable(build(algo, MIXED, action_space, model={"memory": "gru", "cnn": "impala"}))


@pytest.mark.parametrize("layer", [Doubling, Heir, nn.Dropout, lambda: nn.BatchNorm1d(3), hooked, patched])
def test_one_doubtful_layer_keeps_a_step_plain(layer):
    algorithm = build({}, NUMBERS, model={"encoder": lambda space: nn.Sequential(nn.Linear(3, 3), layer())})
    assert not wants_stepper(algorithm) and not is_replayable(algorithm.model)


def test_an_algorithm_that_promises_nothing_is_taped_only_in_acting():
    algorithm = build({"name": f"{ROOT}/examples/reinforce.py:Reinforce"})
    assert is_replayable(algorithm.model) and not wants_stepper(algorithm)


def test_known_layers_and_promised_code_are_replayed_to_the_same_result():
    def encoder(space):
        rows = nn.Unflatten(1, (1, 3)), nn.Conv1d(1, 4, 2), nn.GroupNorm(2, 4), nn.GELU(), nn.MaxPool1d(2)
        return nn.Sequential(*rows, nn.Flatten(), nn.Linear(4, 8), nn.LayerNorm(8), nn.ELU(inplace=True), Promised())

    (plain, arguments), (fast, _) = (
        first_step({"name": PromisedPPO}, NUMBERS, spaces.Discrete(2), model={"encoder": encoder}) for _ in range(2)
    )
    assert wants_stepper(fast)
    stepper = Stepper(fast, lambda: None, lambda: 1e9)
    arguments[0].fill_(1e-3)
    for _ in range(20):
        arguments[1].prepared[0].normal_()
        torch.testing.assert_close(stepper(*arguments), plain.gradient_step(*arguments))
    assert all(shape.fast for shape in stepper._shapes.values()) and not stepper.take_news()
    assert_acts_alike(fast, NUMBERS, spaces.Discrete(2))
    with pytest.raises(TypeError, match="takes only tensors, and was given a float"):
        stepper(1e-3, *arguments[1:])
