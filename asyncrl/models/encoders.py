"""From observation leaves to one feature vector. The space alone decides how each leaf is encoded."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor, nn

from asyncrl import references
from asyncrl.config.schema import ModelConfig
from asyncrl.envs.spaces import Leaf, Spaces
from asyncrl.envs.visible import Visible, require_keys
from asyncrl.errors import ConfigError
from asyncrl.models import layers
from asyncrl.models.normalizer import Standardizer
from asyncrl.models.outliers import Clipper
from asyncrl.models.tensors import to_tensor

_WIDEST_ONE_HOT = 1024
_EMBEDDING = 32
_SMALLEST_PICTURE = 36
_SMALLEST_GRID = 4
Statistics = list[tuple[Standardizer | Clipper, Tensor]]


class Part(nn.Module):
    """Encodes one leaf. `prepare` is the half with no gradient, which a batch goes through only once."""

    size: int
    summary: str

    def prepare(self, x: Tensor) -> Tensor:
        return x

    def statistics(self, x: Tensor) -> Statistics:
        """Whatever keeps running statistics of x [T, B, ...], with x laid out for it."""
        return []

    def forward(self, x: Tensor) -> Tensor:
        return x


class Measured(Part):
    """Values of a Box. They are standardised, or else only have their outliers clipped."""

    def __init__(self, leaf: Leaf, channels: int, normalize: bool) -> None:
        super().__init__()
        self._channels = channels
        self.moments = Standardizer(leaf, channels) if normalize else None
        self.guard = Clipper(leaf.name) if not normalize and leaf.kind == "Box" and leaf.dtype.itemsize > 1 else None
        self._scaled = [module for module in (self.moments, self.guard) if module]  # quicker to reach than a submodule

    def channels_last(self, x: Tensor) -> Tensor:
        return x if x.ndim == 2 else x.reshape(-1, self._channels)

    def prepare(self, x: Tensor) -> Tensor:
        x = self.channels_last(x)
        return self._scaled[0].forward(x) if self._scaled else x

    def statistics(self, x: Tensor) -> Statistics:
        grid = x.shape[:2]
        if self.moments:
            return [(self.moments, self.channels_last(x.flatten(0, 1)).reshape(*grid, -1, self._channels))]
        return [(self.guard, x.reshape(*grid, -1, 1))] if self.guard else []


class Numbers(Measured):
    def __init__(self, leaf: Leaf, normalize: bool) -> None:
        super().__init__(leaf, leaf.size, normalize)
        self.size, self.summary = leaf.size, "standardised" if normalize else "as it is"

    def prepare(self, x: Tensor) -> Tensor:
        return super().prepare(x).float()


class Raw(Measured):
    """A leaf on its way to the user's encoder."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf, 1, normalize=False)

    def channels_last(self, x: Tensor) -> Tensor:
        return x


class Choices(Part):
    """Each element has its own block of codes: one-hot while they are few, and embedded beyond that."""

    offsets: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        *starts, self._codes = accumulate(leaf.choices, initial=0)
        offsets = torch.tensor(starts) - torch.tensor(leaf.low.flatten().tolist())
        self.register_buffer("offsets", offsets, persistent=False)
        self.table = nn.Embedding(self._codes, _EMBEDDING) if max(leaf.choices) > _WIDEST_ONE_HOT else None
        self.size, self.summary = (leaf.size * _EMBEDDING, "embedding") if self.table else (self._codes, "one-hot")

    def prepare(self, x: Tensor) -> Tensor:
        codes = x.reshape(x.shape[0], len(self.offsets)).long() + self.offsets
        return codes if self.table else x.new_zeros(x.shape[0], self._codes, dtype=torch.float32).scatter_(1, codes, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.table(x).flatten(1) if self.table else x


class Words(Part):
    """A sum of word embeddings, each gated by its place so that order matters."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.size = _EMBEDDING
        self.summary = f"embedding of its first {leaf.size} words" + " and signs" * leaf.with_signs
        self.table = nn.Embedding(int(leaf.high.max()) + 1, _EMBEDDING, padding_idx=0)
        self.places = nn.Parameter(1 + 0.5 * torch.randn(leaf.size, _EMBEDDING))

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = (self.table(x.long()) * self.places).sum(1)
        return total / (x != 0).sum(1, keepdim=True).clamp(min=1).float().sqrt() / 2


class Image(Measured):
    """A picture or a grid, with its channels first or last, and perhaps a stack of those."""

    in_bfloat16 = False

    def __init__(self, leaf: Leaf, axis: int, config: ModelConfig) -> None:
        height, width = leaf.shape[axis : axis + 2]
        channels, is_picture = leaf.size // (height * width), min(height, width) >= _SMALLEST_PICTURE
        gain = 1 / 255 if is_picture and leaf.dtype.name == "uint8" and leaf.high.max() == 255 else 1.0
        super().__init__(leaf, channels, config.normalize_observations and gain == 1 and leaf.dtype.kind != "b")
        self._layout = (math.prod(leaf.shape[:axis]), height, width, math.prod(leaf.shape[axis + 2 :]))
        self.is_picture, self._gain = is_picture, gain
        if is_picture:
            network = (layers.nature_cnn if config.cnn == "nature" else layers.impala_cnn)(channels)
            self.size, self.summary = (512, "Nature CNN") if config.cnn == "nature" else (256, "IMPALA CNN")
        else:
            wide = config.grid_cnn == "wide"
            network = layers.grid_cnn(channels, min(height, width), wide=wide)
            self.size, self.summary = 128, "wide CNN" if wide else "small CNN"
        self.summary += f" over {height}x{width}x{channels}"
        self.convolutions = nn.Sequential(*network)
        outputs = self.convolutions(torch.zeros(1, channels, height, width)).numel()
        self.linear = layers.orthogonal(nn.Linear(outputs, self.size))

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(torch.bfloat16 if self.in_bfloat16 else torch.float32, copy=True).mul_(self._gain)
        # Convolutions are fastest with the channels last in memory, which these permutations leave in place.
        with torch.autocast(x.device.type, torch.bfloat16) if self.in_bfloat16 else nullcontext():
            maps = self.convolutions(x.permute(0, 3, 1, 2))
            features: Tensor = self.linear(maps.permute(0, 2, 3, 1).flatten(1))
        return features.float().relu_()

    def channels_last(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], *self._layout).permute(0, 2, 3, 1, 4).flatten(3).contiguous()


class ByLeaf(nn.Module):
    """Has a part for each leaf. A mask after the leaves is ignored."""

    def __init__(self, parts: list[Part]) -> None:
        super().__init__()
        self._parts = parts
        self.parts = nn.ModuleList(parts)

    def prepare(self, obs: Sequence[Tensor]) -> list[Tensor]:
        """obs: [N, ...] per leaf."""
        return [part.prepare(x) for part, x in zip(self._parts, obs, strict=False)]

    def statistics(self, obs: Sequence[Tensor]) -> Statistics:
        """obs: [T, B, ...] per leaf."""
        return [pair for part, x in zip(self._parts, obs, strict=False) for pair in part.statistics(x)]


class Encoder(ByLeaf):
    def __init__(self, leaves: Sequence[Leaf], config: ModelConfig) -> None:
        super().__init__([_part_for(leaf, config) for leaf in leaves])
        self.size = sum(part.size for part in self._parts)
        self.summary = "; ".join(f"{leaf.name}: {part.summary}" for leaf, part in zip(leaves, self._parts, strict=True))

    def train(self, mode: bool = True) -> Self:
        """It has no modes, and walking its modules twice an update would show in short ones."""
        return self

    def forward(self, prepared: Sequence[Tensor]) -> Tensor:
        features = [part.forward(x) for part, x in zip(self._parts, prepared, strict=False)]
        return features[0] if len(features) == 1 else torch.cat(features, 1)


class UserEncoder(ByLeaf):
    """The user's module. It gets raw values in the space's nesting: int64 for choices and text, else float32."""

    def __init__(self, spaces: Spaces, factory: Callable[..., object]) -> None:
        from asyncrl.envs.describe import to_gymnasium

        super().__init__([Raw(leaf) for leaf in spaces.observation.leaves])
        self._tree = spaces.observation
        module = factory(to_gymnasium(spaces.observation))
        if not isinstance(module, nn.Module):
            raise ConfigError(f"model.encoder returned a {type(module).__name__}, expected a torch.nn.Module.")
        self.module = module.eval()
        blank = [to_tensor(rows) for rows in spaces.new_rows(2)]
        with torch.no_grad():
            features = self.forward(self.prepare(blank))
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise ConfigError(f"model.encoder's module gave {found} for 2 observations, expected (2, features).")
        self.size, self.summary = features.shape[1], f"{type(module).__name__} from model.encoder"

    def forward(self, prepared: Sequence[Tensor]) -> Tensor:
        pairs = zip(self._tree.leaves, prepared, strict=False)
        kinds = {"Box": torch.float32, "MultiBinary": torch.float32}
        # A copy, because the module may change its input in place.
        values = [x.to(kinds.get(leaf.kind, torch.int64), copy=True) for leaf, x in pairs]
        features: Tensor = self.module(self._tree.assemble(values))
        return features


class SplitEncoder(nn.Module):
    """For `model.critic_only`. In what it prepares and in its features, the actor's part comes first.

    So `shared.forward` can be given all that was prepared, and reads only what the actor may see.
    """

    def __init__(self, spaces: Spaces, config: ModelConfig) -> None:
        super().__init__()
        require_keys(spaces, config.critic_only)
        visible = Visible(spaces, config.critic_only)
        self._seen, self._hidden = visible.seen, visible.hidden
        self.shared = _one_encoder(visible.spaces, config)
        self.private = Encoder([spaces.observation.leaves[i] for i in visible.hidden], config)
        self.size = self.shared.size + self.private.size
        self.summary = f"{self.shared.summary}; for the critic only, {self.private.summary}"

    def prepare(self, obs: Sequence[Tensor]) -> list[Tensor]:
        return self.shared.prepare([obs[i] for i in self._seen]) + self.private.prepare([obs[i] for i in self._hidden])

    def statistics(self, obs: Sequence[Tensor]) -> Statistics:
        shared = self.shared.statistics([obs[i] for i in self._seen])
        return shared + self.private.statistics([obs[i] for i in self._hidden])

    def forward(self, prepared: Sequence[Tensor]) -> Tensor:
        return torch.cat([self.shared.forward(prepared), self.private.forward(prepared[len(self._seen) :])], 1)


def build_encoder(spaces: Spaces, config: ModelConfig) -> Encoder | UserEncoder | SplitEncoder:
    return SplitEncoder(spaces, config) if config.critic_only else _one_encoder(spaces, config)


def _one_encoder(spaces: Spaces, config: ModelConfig) -> Encoder | UserEncoder:
    if config.encoder is None:
        return Encoder(spaces.observation.leaves, config)
    return UserEncoder(spaces, references.load(config.encoder))


def _part_for(leaf: Leaf, config: ModelConfig) -> Part:
    if leaf.kind == "Text":
        return Words(leaf)
    if leaf.kind in ("Discrete", "MultiDiscrete"):
        return Choices(leaf)
    if (axis := image_axis(leaf)) is not None:
        return Image(leaf, axis, config)
    return Numbers(leaf, config.normalize_observations and leaf.kind == "Box" and leaf.dtype.kind != "b")


def image_axis(leaf: Leaf) -> int | None:
    """Where height and width start, if the leaf is a picture or a grid."""
    shape = leaf.shape
    if leaf.kind not in ("Box", "MultiBinary") or not 2 <= len(shape) <= 4:
        return None
    if len(shape) == 2:  # most are tables, such as a window of prices
        return 0 if leaf.dtype.name == "uint8" and min(shape) >= _SMALLEST_PICTURE else None

    def rank(axis: int) -> tuple[bool, bool, int]:
        # A square pair is the plane even where the channels outnumber it, as on a chessboard.
        height, width = shape[axis : axis + 2]
        return min(height, width) >= _SMALLEST_PICTURE, height == width, height * width

    axes = [axis for axis in range(len(shape) - 1) if min(shape[axis : axis + 2]) >= _SMALLEST_GRID]
    return max(axes, key=rank, default=None)
