"""A GRU over sequences in which episodes begin at any row, with its gradient written out.

On a CPU torch has no fused GRU, and autograd spends some thirty small kernels on each row. Here all that does not
depend on the row before is computed for every row at once, and the shapes are fixed, so that a step can be taped.
"""

from typing import Any

import torch
from torch import Tensor


class GruScan(torch.autograd.Function):
    """Takes `fed` [T, B, 3H], the inputs through their weights and bias; `keep` [T, B, 1], which is 0 in a row that
    begins an episode and otherwise 1; the first state, which gets no gradient; and torch's `weight_hh` and `bias_hh`.
    """

    @staticmethod
    def forward(ctx: Any, fed: Tensor, keep: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        size, transposed = state.shape[1], weight.T.contiguous()
        gates = torch.cat([fed[..., : 2 * size], torch.zeros_like(fed[..., 2 * size :])], 2).add_(bias)
        candidates = fed[..., 2 * size :].clone()
        befores, outputs = torch.empty_like(candidates), torch.empty_like(candidates)
        rows = _rows(keep, befores, gates, gates[..., : 2 * size], *gates.chunk(3, 2), candidates, outputs)
        for kept, before, gate, squashed, reset, update, recalled, candidate, output in rows:
            gate.addmm_(torch.mul(state, kept, out=before), transposed)
            squashed.sigmoid_()
            state = torch.lerp(candidate.addcmul_(reset, recalled).tanh_(), before, update, out=output)
        ctx.save_for_backward(keep, weight, befores, gates, candidates)
        return outputs

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        keep, weight, befores, gates, candidates = ctx.saved_tensors
        reset, update, recalled = gates.chunk(3, 2)
        # Each slope is that of a row's output by a gate's input.
        candidate_slope = (1 - update) * (1 - candidates * candidates)
        reset_slope = candidate_slope * recalled * _sigmoid_slope(reset)
        slopes = torch.stack([reset_slope, (befores - candidates) * _sigmoid_slope(update), candidate_slope * reset], 2)
        passed, totals = slopes * keep[..., None], given.clone(memory_format=torch.contiguous_format)
        rows = _rows(
            passed[1:], passed[1:].flatten(2), (update * keep)[1:], totals[1:], totals[1:, :, None], totals[:-1]
        )
        for by_gate, flat, directly, total, for_gates, earlier in reversed(rows):
            by_gate.mul_(for_gates)
            earlier.addmm_(flat, weight).addcmul_(total, directly)
        by_gates = slopes.mul_(totals[:, :, None]).flatten(2)
        by_fed = torch.cat([by_gates[..., : 2 * totals.shape[2]], candidate_slope * totals], 2)
        return by_fed, None, None, by_gates.flatten(0, 1).T @ befores.flatten(0, 1), by_gates.sum((0, 1))


def _rows(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(tensor.unbind() for tensor in tensors), strict=True))


def _sigmoid_slope(output: Tensor) -> Tensor:
    return torch.addcmul(output, output, output, value=-1)
