"""Every operator that training uses has a kernel for Apple GPUs, going by the table that torch ships."""

from pathlib import Path

import pytest
import torch
import torchgen
from gymnasium import spaces
from ruamel.yaml import YAML
from torch.utils._python_dispatch import TorchDispatchMode

from asyncrl.models.tensors import to_tensor
from asyncrl.rollout.data import Shapes, allocate, gather
from tests.test_algorithms import build
from tests.test_compile import ALGORITHMS, MIXED

#: What torch itself picks on a CPU, in place of an operator that has its own kernel on an Apple GPU.
CHOSEN_FOR_CPU = {"mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "aten":
            self.names.add(op.name().removeprefix("aten::"))
        return op(*args, **kwargs or {})


@pytest.fixture(scope="module")
def lacking():
    """The operators with kernels for some devices, and none that serves an Apple GPU."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {entry["func"].split("(")[0]: entry for entry in YAML(typ="safe").load(table)}

    def serves(entry):
        keys = {key for keys in entry.get("dispatch", {}) for key in keys.split(", ")}
        if "MPS" in keys or any(key.startswith("Composite") for key in keys):
            return True
        if "structured_delegate" in entry:
            return serves(entries[entry["structured_delegate"]])
        return not keys and "ufunc_inner_loop" not in entry

    return {name for name, entry in entries.items() if not serves(entry)} - CHOSEN_FOR_CPU


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "action_space", "model"),
    [
        *((algo, action_space, {}) for algo, action_space in ALGORITHMS),
        ({"name": "ppo"}, spaces.Box(-100, 100, (1,)), {"memory": "lstm", "feed_previous": True, "cnn": "impala"}),
        ({"name": "a2c"}, spaces.Discrete(2), {"memory": "gru", "normalize_observations": False}),
        ({"name": "sac"}, spaces.Box(-100, 100, (1,)), {}),
    ],
)
def test_acting_and_learning_use_only_what_an_apple_gpu_has(lacking, algo, action_space, model):
    more = {"text": spaces.Text(8), "time": spaces.Box(0, 2**40, (1,), "int64"), "many": spaces.Discrete(2000)}
    algo = {**algo, "minibatch_size": 8, **({"learning_starts": 0} if algo["name"] in ("dqn", "sac") else {})}
    algorithm = build(algo, spaces.Dict({**MIXED.spaces, **more}), action_space, model=model)
    net = algorithm.model
    store = allocate(Shapes(algorithm.spaces.obs_specs, net.action_size, net.behaviour_size, net.state_size, {}), 4, 4)
    store.truncated[1, 1], store.rewards[:], store.rewards[2, 2], store.envs[:] = True, 1, 1e6, range(4)
    batch = gather(store, range(4)).map(to_tensor)
    for leaf in batch.obs:
        if leaf.is_floating_point():
            leaf.normal_()[2, 2] = 1e6
    noise = net.noise(4, torch.default_generator)
    with Operators() as used:
        algorithm.learn_from(batch, 0)
        net.act([leaf[0] for leaf in batch.obs], batch.state, noise, batch.envs)
    assert "addmm" in used.names and "mkldnn_linear" in lacking
    assert not used.names & lacking
