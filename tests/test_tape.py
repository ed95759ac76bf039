"""A replayed call gives what the plain one would, whatever has changed in between."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncrl.learner.fast.arguments import copied, tensors_in
from asyncrl.learner.fast.recorded import RecordedStep
from asyncrl.learner.fast.stepper import Stepper
from asyncrl.models import tape as tapes
from asyncrl.models.tape import Tape
from asyncrl.models.tensors import CPU, copy_each, lerp_each
from asyncrl.policy.runner import ModelRunner
from tests.test_algorithms import build
from tests.test_compile import ALGORITHMS, MIXED, NUMBERS, first_step
from tests.test_spaces import checked, trees


def assert_acts_alike(algorithm, observation_space, action_space):
    """With new observations, envs, weights and statistics at each call, and three kinds of call in turn."""
    model = algorithm.model.eval().requires_grad_(False)
    env, _ = checked(observation_space, action_space)
    plain, taped = (ModelRunner(model, CPU, taped=taped) for taped in (False, True))
    random = np.random.default_rng(0)
    observation_space.seed(0)
    for rows, greedy in [(1, False), (3, False), (3, True)] * 3:
        obs, state = env.spaces.new_rows(rows), random.normal(size=(rows, model.state_size)).astype("float32")
        for i in range(rows):
            env.accept_reset((observation_space.sample(), {}), obs, i)
        noise = None if greedy else model.noise(rows, torch.default_generator).numpy()
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor += 0.05 * torch.rand(tensor.shape)
        arguments = obs, state, random.integers(4, size=rows), noise
        for found, expected in zip(taped(*arguments), plain(*arguments), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
    assert all(taped._tapes.values())
    return taped, arguments


@given(trees, trees, st.sampled_from(["none", "lstm", "gru"]))
@settings(max_examples=30)
@pytest.mark.filterwarnings("ignore:.*precision lowered", "ignore:.*multi-dimensional")
def test_taped_acting_on_any_spaces(observation_space, action_space, memory):
    torch.manual_seed(0)
    model = {"memory": memory, "feed_previous": memory == "gru"}
    assert_acts_alike(build({}, observation_space, action_space, model=model), observation_space, action_space)


@pytest.mark.parametrize(("algo", "action_space"), ALGORITHMS)
def test_taped_acting_of_each_model_and_of_a_copy(algo, action_space):
    torch.manual_seed(0)
    taped, (obs, *rest) = assert_acts_alike(build(algo, MIXED, action_space), MIXED, action_space)
    twin, obs = copy.deepcopy(taped), [np.flip(leaf, 0).copy() for leaf in obs]
    np.testing.assert_allclose(np.hstack(twin(obs, *rest)), np.hstack(taped(obs, *rest)), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("algo", "action_space"), ALGORITHMS)
def test_a_recorded_step_moves_the_weights_as_plain_ones_do(algo, action_space):
    (plain, arguments), (taped, _) = (
        first_step(algo, MIXED, action_space, model={"hidden": [16, 16]}) for _ in range(2)
    )
    taped.load_state_dict(plain.state_dict())
    recorded = RecordedStep(taped, arguments)
    assert recorded.repeatable
    found, expected = [recorded.last_terms()], [plain.gradient_step(*copied(arguments))]
    for lr in (1e-3, 3e-4, 2e-3):
        for tensor in tensors_in(arguments):
            tensor.copy_(tensor.roll(1, 0) if tensor.ndim else torch.tensor(lr))
        found.append(recorded(tensors_in(arguments)))
        expected.append(plain.gradient_step(*copied(arguments)))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(taped.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * float(x.sum()),
        lambda x: x[x > 0],
        lambda x: x.t_(),
        lambda x: x.repeat(99, 1) + 1,
    ],
)
def test_what_cannot_be_replayed_spoils_the_tape(function):
    x = torch.ones(2, 2)
    with Tape(1000) as tape:
        function(x)
    assert tape.spoiled


def assert_stays_right(change=lambda algorithm: None):
    """Steps and acts with the fast forms on offer, and plainly. Returns the stepper's news and the runner's tapes."""
    (plain, arguments), (fast, _) = (first_step({"name": "sac"}, NUMBERS, NUMBERS) for _ in range(2))
    change(plain)
    change(fast)
    stepper, random = Stepper(fast, lambda: None, lambda: 0.0), np.random.default_rng(0)
    runners = ModelRunner(fast.model, CPU, taped=True), ModelRunner(plain.model, CPU, taped=False)
    arguments[0].fill_(1e-3)
    for _ in range(20):
        arguments[1].obs[0].normal_()
        torch.testing.assert_close(stepper(*arguments), plain.gradient_step(*arguments))
        given = [random.normal(size=(2, 3)).astype("f")], np.zeros((2, 0), "f"), np.arange(2), None
        np.testing.assert_allclose(*(runner(*given)[0] for runner in runners), atol=1e-6)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    return stepper.take_news(), list(runners[0]._tapes.values())


def test_a_sound_tape_is_used_and_its_proof_leaves_no_trace():
    news, (recording,) = assert_stays_right()
    assert not news and recording


def test_a_tape_that_froze_a_value_is_not_used():
    def through_numpy(algorithm):
        algorithm.model.encoder.prepare = lambda obs: [torch.from_numpy(np.from_dlpack(obs[0]) * 2)]

    (message,), recordings = assert_stays_right(through_numpy)
    assert "is not used: it disagrees" in message and recordings == [None]


@pytest.mark.parametrize("private", ["mode", "schema", "replay"])
def test_plain_calls_take_over_when_torch_changes_what_tapes_need(monkeypatch, request, private):
    request.addfinalizer(tapes.tapes_work.cache_clear)
    tapes.tapes_work.cache_clear()
    owner, name = {"mode": (Tape, "__enter__"), "schema": (tapes, "_with_output"), "replay": (Tape, "play")}[private]
    monkeypatch.setattr(owner, name, None)
    assert assert_stays_right() == ([], [])


def test_lists_of_tensors_need_no_private_call(monkeypatch):
    monkeypatch.delattr(torch, "_foreach_copy_")
    monkeypatch.delattr(torch, "_foreach_lerp_")
    targets = [torch.zeros(2), torch.zeros(1)]
    copy_each(targets, [torch.ones(2), torch.ones(1)])
    lerp_each(targets, [torch.full((2,), 3.0), torch.full((1,), 5.0)], 0.5)
    assert torch.cat(targets).tolist() == [2, 2, 3]
