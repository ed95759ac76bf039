"""A recurrent layer whose state is cleared at the start of each episode."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asyncrl.config.schema import ModelConfig
from asyncrl.models.gru import GruScan


@dataclass(slots=True)
class Recall:
    """Prepared observations [T * N, ...] of N sequences, and the `rows` among them whose features are wanted.

    `previous` is [T, N, P], as in the state of a `Memory`, and `starts` [T, N] marks where it is cleared.
    """

    prepared: Sequence[Tensor]
    previous: Tensor
    starts: Tensor
    rows: Tensor


class Memory(nn.Module):
    """An env's state is one row: the core, which is h or for an LSTM h then c, and after it `previous`.

    That is the last action, if `feed_previous` is set, and the last reward. Whoever steps the env writes that reward
    into the last column, and zeroes the row when an episode ends.
    """

    def __init__(self, config: ModelConfig, features: int, action_size: int) -> None:
        """`action_size` is that of an encoded action."""
        super().__init__()
        self.size, self.feeds_previous = config.memory_size, config.feed_previous
        self._is_lstm = config.memory == "lstm"
        self.core_size = self.size * (2 if self._is_lstm else 1)
        self.state_size = self.core_size + action_size * self.feeds_previous + 1
        self.summary = f"; {config.memory} of {self.size}"
        inputs = features + (action_size + 1) * self.feeds_previous
        self.rnn = (nn.LSTM if self._is_lstm else nn.GRU)(inputs, self.size)
        for name, parameter in self.rnn.named_parameters():
            if name.startswith("weight"):
                nn.init.orthogonal_(parameter)
            else:
                nn.init.zeros_(parameter)

    def train(self, mode: bool = True) -> Self:
        """Always in training mode: it has no dropout, and cuDNN refuses a backward pass in any other."""
        return self

    def step(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The output [N, H] and the next core."""
        fed = self._with_previous(features, state[:, self.core_size :])
        output, core = self._fused(fed[None], state[:, : self.core_size])
        return output[0], core

    def next_state(self, core: Tensor, encoded_actions: Tensor) -> Tensor:
        return torch.cat([core, self.previous(encoded_actions, core.new_zeros(core.shape[0]))], 1)

    def previous(self, encoded_actions: Tensor, rewards: Tensor) -> Tensor:
        return torch.cat([*[encoded_actions] * self.feeds_previous, rewards[..., None]], -1)

    def unroll(self, features: Tensor, previous: Tensor, starts: Tensor, core: Tensor) -> Tensor:
        """[T, B, H], where `starts` [T, B] marks the rows that begin an episode. Row 0 always takes `core`."""
        x, rnn = self._with_previous(features, previous), self.rnn
        if self._is_lstm or not x.is_cpu:
            return self._in_pieces(x, starts, core)
        keep = torch.cat([torch.ones_like(starts[:1]), ~starts[1:]]).float()[..., None]
        weight_ih, weight_hh, bias_ih, bias_hh = rnn.parameters()
        output: Tensor = GruScan.apply(F.linear(x, weight_ih, bias_ih), keep, core, weight_hh, bias_hh)
        return output

    def recall(self, features: Tensor, recall: Recall) -> Tensor:
        """The output and the features [T * N, F] of the wanted rows, side by side."""
        core = features.new_zeros(recall.starts.shape[1], self.core_size)
        output = self.unroll(features.unflatten(0, recall.starts.shape), recall.previous, recall.starts, core)
        return torch.cat([output.flatten(0, 1), features], 1).index_select(0, recall.rows)

    def _with_previous(self, features: Tensor, previous: Tensor) -> Tensor:
        if not self.feeds_previous:
            return features
        return torch.cat([features, previous[..., :-1], previous[..., -1:].asinh()], -1)

    def _fused(self, x: Tensor, core: Tensor) -> tuple[Tensor, Tensor]:
        """x: [T, B, F] with no episode start after row 0. Returns [T, B, H] and the last core."""
        if self._is_lstm:
            output, last = self.rnn(x, tuple(part.contiguous() for part in core[None].chunk(2, 2)))
            return output, torch.cat(last, 2)[0]
        output, last = self.rnn(x, core[None].contiguous())
        return output, last[0]

    def _in_pieces(self, x: Tensor, starts: Tensor, core: Tensor) -> Tensor:
        """Each piece of an episode becomes a column of its own, so that the fused kernel runs once."""
        steps = len(x)
        begins = starts.clone()
        begins[0] = True
        piece = begins.T.flatten().cumsum(0).view(-1, steps).T - 1
        time = torch.arange(steps, device=x.device)[:, None]
        place = time - (time * begins).cummax(0).values
        pieces = int(piece[-1, -1]) + 1
        index = (place * pieces + piece).flatten()
        padded = x.new_zeros((int(place.max()) + 1) * pieces, x.shape[2]).index_copy(0, index, x.flatten(0, 1))
        first = core.new_zeros(pieces, self.core_size).index_copy(0, piece[0], core)
        output, _ = self._fused(padded.unflatten(0, (-1, pieces)), first)
        return output.flatten(0, 1).index_select(0, index).view(steps, -1, self.size)


def memory_for(config: ModelConfig, features: int, action_size: int) -> Memory | None:
    return None if config.memory == "none" else Memory(config, features, action_size)


#: What a network that learns from a replay reads: prepared observations, or with a memory their sequences.
type Reading = Sequence[Tensor] | Recall


def features_of(encoder: nn.Module, memory: Memory | None, reading: Reading) -> Tensor:
    if isinstance(reading, Recall):
        assert memory is not None
        return memory.recall(encoder.forward(reading.prepared), reading)
    features: Tensor = encoder.forward(reading)
    return features
