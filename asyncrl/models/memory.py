"""A recurrent layer whose state is cleared at the start of each episode."""

from typing import Self

import torch
from torch import Tensor, nn


class Memory(nn.Module):
    """Its state is one row per env: h for a GRU, h then c for an LSTM. Zeros start an episode."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.size, self._is_lstm = size, kind == "lstm"
        self.state_size = size * (2 if self._is_lstm else 1)
        self.rnn = (nn.LSTM if self._is_lstm else nn.GRU)(inputs, size)
        for name, parameter in self.rnn.named_parameters():
            if name.startswith("weight"):
                nn.init.orthogonal_(parameter)
            else:
                nn.init.zeros_(parameter)

    def train(self, mode: bool = True) -> Self:
        """Always in training mode: it has no dropout, and cuDNN refuses a backward pass in any other."""
        return self

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """x: [T, B, F] with no episode start after row 0; state: [B, S]. Returns [T, B, H] and the last state."""
        if self._is_lstm:
            output, last = self.rnn(x, tuple(part.contiguous() for part in state[None].chunk(2, 2)))
            return output, torch.cat(last, 2)[0]
        output, last = self.rnn(x, state[None].contiguous())
        return output, last[0]

    def unroll(self, x: Tensor, starts: Tensor, state: Tensor) -> Tensor:
        """Like `forward`, where `starts` [T, B] marks the rows that begin an episode. Row 0 always takes `state`.

        Each piece of an episode becomes a column of its own, so that the fused kernel runs once.
        """
        steps = len(x)
        begins = starts.clone()
        begins[0] = True
        piece = begins.T.flatten().cumsum(0).view(-1, steps).T - 1
        time = torch.arange(steps, device=x.device)[:, None]
        place = time - (time * begins).cummax(0).values
        pieces = int(piece[-1, -1]) + 1
        index = (place * pieces + piece).flatten()
        padded = x.new_zeros((int(place.max()) + 1) * pieces, x.shape[2]).index_copy(0, index, x.flatten(0, 1))
        first = state.new_zeros(pieces, self.state_size).index_copy(0, piece[0], state)
        output, _ = self.forward(padded.unflatten(0, (-1, pieces)), first)
        return output.flatten(0, 1).index_select(0, index).view(steps, -1, self.size)
