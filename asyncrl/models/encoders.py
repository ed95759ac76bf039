"""From observation leaves to one feature vector. The space alone decides how each leaf is encoded."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import accumulate

import torch
from torch import Tensor, nn

from asyncrl import references
from asyncrl.config.schema import ModelConfig
from asyncrl.envs.spaces import TEXT_VOCABULARY, TEXT_WORDS, Leaf, Spaces
from asyncrl.errors import ConfigError
from asyncrl.models import layers
from asyncrl.models.normalizer import RunningMoments
from asyncrl.models.tensors import to_tensor

_WIDEST_ONE_HOT = 1024
_EMBEDDING = 32
_SMALLEST_PICTURE = 36
_SMALLEST_GRID = 4


class Part(nn.Module):
    """Encodes one leaf. `prepare` is the half with no gradient, which a batch goes through only once."""

    size: int
    summary: str

    def prepare(self, x: Tensor) -> Tensor:
        return x

    def observe(self, x: Tensor) -> None:
        """Move any running statistics."""

    def forward(self, x: Tensor) -> Tensor:
        return x


class Numbers(Part):
    def __init__(self, leaf: Leaf, normalize: bool) -> None:
        super().__init__()
        self.size, self.summary = leaf.size, "standardised" if normalize else "as it is"
        self.moments = RunningMoments(leaf.size) if normalize else None
        self._standardize: Callable[[Tensor], Tensor] = self.moments.standardize if self.moments else lambda x: x

    def prepare(self, x: Tensor) -> Tensor:
        return self._standardize((x if x.ndim == 2 else x.reshape(-1, self.size)).float())

    def observe(self, x: Tensor) -> None:
        if self.moments:
            self.moments.update(x.reshape(-1, self.size).float())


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

    def __init__(self) -> None:
        super().__init__()
        self.size, self.summary = _EMBEDDING, f"embedding of its first {TEXT_WORDS} words"
        self.table = nn.Embedding(TEXT_VOCABULARY, _EMBEDDING, padding_idx=0)
        self.places = nn.Parameter(1 + 0.5 * torch.randn(TEXT_WORDS, _EMBEDDING))

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = (self.table(x.long()) * self.places).sum(1)
        return total / (x != 0).sum(1, keepdim=True).clamp(min=1).float().sqrt() / 2


class Image(Part):
    """A picture or a grid, with its channels first or last, and perhaps a stack of those."""

    in_bfloat16 = False

    def __init__(self, leaf: Leaf, axis: int, config: ModelConfig) -> None:
        super().__init__()
        height, width = leaf.shape[axis : axis + 2]
        self._layout = (math.prod(leaf.shape[:axis]), height, width, math.prod(leaf.shape[axis + 2 :]))
        channels, is_picture = leaf.size // (height * width), min(height, width) >= _SMALLEST_PICTURE
        self.is_picture = is_picture
        if is_picture:
            network = (layers.nature_cnn if config.cnn == "nature" else layers.impala_cnn)(channels)
            self.size, self.summary = (512, "Nature CNN") if config.cnn == "nature" else (256, "IMPALA CNN")
        else:
            network, self.size, self.summary = layers.grid_cnn(channels, min(height, width)), 128, "small CNN"
        self.summary += f" over {height}x{width}x{channels}"
        self._gain = 1 / 255 if is_picture and leaf.dtype.name == "uint8" and leaf.high.max() == 255 else 1.0
        normalize = config.normalize_observations and self._gain == 1 and leaf.dtype.kind != "b"
        self.moments = RunningMoments(channels) if normalize else None
        self.convolutions = nn.Sequential(*network)
        outputs = self.convolutions(torch.zeros(1, channels, height, width)).numel()
        self.linear = layers.orthogonal(nn.Linear(outputs, self.size))

    def prepare(self, x: Tensor) -> Tensor:
        x = self._channels_last(x)
        return self.moments.standardize(x.float()) if self.moments else x

    def observe(self, x: Tensor) -> None:
        if self.moments:
            self.moments.update(self._channels_last(x).flatten(0, 2).float())

    def forward(self, x: Tensor) -> Tensor:
        # Convolutions are fastest with the channels last in memory, which these permutations leave in place.
        with torch.autocast(x.device.type, torch.bfloat16) if self.in_bfloat16 else nullcontext():
            maps = self.convolutions(x.to(torch.float32, copy=True).mul_(self._gain).permute(0, 3, 1, 2))
            features: Tensor = self.linear(maps.permute(0, 2, 3, 1).flatten(1))
        return features.float().relu_()

    def _channels_last(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], *self._layout).permute(0, 2, 3, 1, 4).flatten(3).contiguous()


class Encoder(nn.Module):
    def __init__(self, spaces: Spaces, config: ModelConfig) -> None:
        super().__init__()
        leaves = spaces.observation.leaves
        self._parts = [_part_for(leaf, config) for leaf in leaves]
        self.parts = nn.ModuleList(self._parts)
        self.size = sum(part.size for part in self._parts)
        self.summary = "; ".join(f"{leaf.name}: {part.summary}" for leaf, part in zip(leaves, self._parts, strict=True))

    def prepare(self, obs: Sequence[Tensor]) -> list[Tensor]:
        """obs: [N, ...] per leaf. A mask after the leaves is ignored."""
        return [part.prepare(x) for part, x in zip(self._parts, obs, strict=False)]

    def observe(self, obs: Sequence[Tensor]) -> None:
        for part, x in zip(self._parts, obs, strict=False):
            part.observe(x)

    def forward(self, prepared: Sequence[Tensor]) -> Tensor:
        features = [part.forward(x) for part, x in zip(self._parts, prepared, strict=False)]
        return features[0] if len(features) == 1 else torch.cat(features, 1)


class UserEncoder(nn.Module):
    """The user's module. It gets raw values in the space's nesting: int64 for choices and text, else float32."""

    def __init__(self, spaces: Spaces, factory: Callable[..., object]) -> None:
        from asyncrl.envs.describe import to_gymnasium

        super().__init__()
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

    def prepare(self, obs: Sequence[Tensor]) -> list[Tensor]:
        return list(obs[: len(self._tree.leaves)])

    def observe(self, obs: Sequence[Tensor]) -> None:
        pass

    def forward(self, prepared: Sequence[Tensor]) -> Tensor:
        pairs = zip(self._tree.leaves, prepared, strict=False)
        kinds = {"Box": torch.float32, "MultiBinary": torch.float32}
        # A copy, because the module may change its input in place.
        values = [x.to(kinds.get(leaf.kind, torch.int64), copy=True) for leaf, x in pairs]
        features: Tensor = self.module(self._tree.assemble(values))
        return features


def build_encoder(spaces: Spaces, config: ModelConfig) -> Encoder | UserEncoder:
    return Encoder(spaces, config) if config.encoder is None else UserEncoder(spaces, references.load(config.encoder))


def set_precision(networks: nn.Module, precision: str) -> None:
    """Only a CNN over pictures does enough arithmetic to gain from bfloat16. Its weights stay float32."""
    if precision != "float32":
        torch.backends.cuda.matmul.allow_tf32 = True
    for module in networks.modules():
        if isinstance(module, Image):
            module.in_bfloat16 = module.is_picture and precision == "bfloat16"


def _part_for(leaf: Leaf, config: ModelConfig) -> Part:
    if leaf.kind == "Text":
        return Words()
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
