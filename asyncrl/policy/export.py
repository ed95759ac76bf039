"""A policy as one ONNX file: raw observations in, env-ready actions out."""

import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.envs.actions import box_mapping, raw_columns
from asyncrl.envs.spaces import Leaf
from asyncrl.files import replacing
from asyncrl.policy.saved import Policy

#: Pinned, so that a newer torch does not write files that a deployed runtime refuses.
OPSET = 20


class _Whole(nn.Module):
    """The greedy policy with all that surrounds it, for a batch of envs."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.model, self._spaces = policy.model, policy.acting_spaces

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        count = len(self._spaces.obs_specs)
        obs, memory = inputs[:count], inputs[count:]
        state = torch.cat([memory[0][:, :-1], memory[1][:, None]], 1) if memory else torch.zeros(0)
        raw, _, state = self.model.act(obs, state, None, torch.zeros(0))
        actions = [_decode(raw[:, columns], leaf) for leaf, columns in raw_columns(self._spaces)]
        return [*actions, state] if memory else actions


def export(policy: Policy, path: Path) -> dict[str, list[str]]:
    """Write the file, and return the names of its inputs and outputs."""
    spaces, state_size = policy.acting_spaces, policy.model.state_size
    example = [torch.from_numpy(rows) for rows in spaces.new_rows(2)]
    inputs = [_name("observation", leaf) for leaf in spaces.observation.leaves] + ["mask"] * bool(spaces.mask)
    outputs = [_name("action", leaf) for leaf in spaces.action.leaves]
    if state_size:
        example += [torch.zeros(2, state_size), torch.zeros(2)]
        inputs, outputs = [*inputs, "state", "reward"], [*outputs, "next_state"]
    batch = torch.export.Dim("batch")
    silenced = logging.root.manager.disable
    logging.disable(max(silenced, logging.WARNING))  # the exporter's notes on its own internals
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Whole(policy).eval(),
                (example,),
                input_names=inputs,
                output_names=outputs,
                dynamic_shapes=([{0: batch}] * len(example),),
                opset_version=OPSET,
                verbose=False,
            )
    finally:
        logging.disable(silenced)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    with replacing(path) as file:
        file.write(program.model_proto.SerializeToString())
    return {"inputs": inputs, "outputs": outputs}


def _name(root: str, leaf: Leaf) -> str:
    return ".".join(map(str, (root, *leaf.path)))


def _decode(raw: Tensor, leaf: Leaf) -> Tensor:
    dtype = torch.from_numpy(np.empty(0, leaf.dtype)).dtype
    if leaf.kind != "Box":
        values = raw.long() + torch.tensor(leaf.low.ravel().tolist())
    else:
        low, high, scale, centre = map(torch.from_numpy, box_mapping(leaf))
        values = torch.minimum(torch.maximum(raw.to(scale.dtype) * scale + centre, low), high)
        values = values if dtype.is_floating_point else values.round()
    return values.to(dtype).reshape(-1, *leaf.shape)
