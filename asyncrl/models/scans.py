"""A GRU and an LSTM over sequences in which episodes begin at any row, with their gradients written out.

torch's own layers cannot clear their state in mid-sequence, and autograd would spend some thirty small kernels on
each row. Here all that does not depend on the row before is computed for every row at once, and the shapes are fixed,
so that a gradient step can be recorded.

Both take `fed` [T, B, gates * H], which is the inputs through their weights and bias; `keep` [T, B, 1], which is 0 in
a row that begins an episode and otherwise 1; the first state, which gets no gradient; and torch's `weight_hh` and
`bias_hh`. They return the outputs [T, B, H].
"""

from typing import Any

import torch
from torch import Tensor


class GruScan(torch.autograd.Function):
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
        return by_fed, None, None, *_by_weight_and_bias(by_gates, befores)


class LstmScan(torch.autograd.Function):
    """Its state is h, then c."""

    @staticmethod
    def forward(ctx: Any, fed: Tensor, keep: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        size, transposed, gates = state.shape[1] // 2, weight.T.contiguous(), fed + bias
        befores, states = (fed.new_empty(*fed.shape[:2], 2 * size) for _ in range(2))
        shown = torch.empty_like(fed[..., :size])
        parts = *befores.chunk(2, 2), gates[..., : 2 * size], *gates.chunk(4, 2), *states.chunk(2, 2)
        for kept, before, gate, after, visible, *views in _rows(keep, befores, gates, states, shown, *parts):
            old_output, old_cell, squashed, write, forget, candidate, show, output, cell = views
            torch.mul(state, kept, out=before)
            gate.addmm_(old_output, transposed)
            squashed.sigmoid_()
            torch.mul(forget, old_cell, out=cell).addcmul_(write, candidate.tanh_())
            torch.mul(show.sigmoid_(), torch.tanh(cell, out=visible), out=output)
            state = after
        ctx.save_for_backward(keep, weight, befores, gates, shown)
        return states[..., :size].clone()

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        keep, weight, befores, gates, shown = ctx.saved_tensors
        (write, forget, candidate, show), (old_outputs, old_cells) = gates.chunk(4, 2), befores.chunk(2, 2)
        # The first three slopes are those of a row's cell by a gate's input, and the last that of its output.
        of_cell = (
            candidate * _sigmoid_slope(write),
            old_cells * _sigmoid_slope(forget),
            write * (1 - candidate.square()),
        )
        slopes = torch.stack([*of_cell, shown * _sigmoid_slope(show)], 2)
        outputs, cells = given.clone(memory_format=torch.contiguous_format), torch.zeros_like(given)
        passed, through, carried = slopes * keep[..., None], show * (1 - shown * shown), forget * keep
        later = (
            passed.flatten(2),
            passed[:, :, :3],
            passed[:, :, 3],
            through,
            carried,
            outputs,
            cells,
            cells[:, :, None],
        )
        for *views, earlier_output, earlier_cell in reversed(_rows(*(x[1:] for x in later), outputs[:-1], cells[:-1])):
            flat, by_cell, by_output, to_cell, to_earlier, output, cell, for_gates = views
            torch.mul(cell.addcmul_(output, to_cell), to_earlier, out=earlier_cell)
            by_cell.mul_(for_gates)
            by_output.mul_(output)
            earlier_output.addmm_(flat, weight)
        cells[0].addcmul_(outputs[0], through[0])
        by_gates = slopes.mul_(torch.stack([cells, cells, cells, outputs], 2)).flatten(2)
        return by_gates, None, None, *_by_weight_and_bias(by_gates, old_outputs)


def _rows(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(tensor.unbind() for tensor in tensors), strict=True))


def _sigmoid_slope(output: Tensor) -> Tensor:
    return torch.addcmul(output, output, output, value=-1)


def _by_weight_and_bias(by_gates: Tensor, befores: Tensor) -> tuple[Tensor, Tensor]:
    return by_gates.flatten(0, 1).T @ befores.flatten(0, 1), by_gates.sum((0, 1))
