"""What a sweep varies, and the settings of each of its runs."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from asyncrl.config import Config
from asyncrl.config.sources import Settings, from_keywords, merge, split_word
from asyncrl.config.stored import to_plain
from asyncrl.config.validate import validate
from asyncrl.errors import ConfigError

#: A value for each swept key.
Point = dict[str, Any]
_MOST_RUNS = 10_000
_RANGE = re.compile(r"\s*(log)?(uniform|int)\((.*)\)\s*")
#: A quote opens only at the start of a value, so an apostrophe inside a word is plain text.
_TOKEN = re.compile(r"""(?<![^\s,:\[{(])(?:"(?:\\.|[^"\\])*"|'(?:''|[^'])*')|.""", re.DOTALL)


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool
    whole: bool

    @classmethod
    def parse(cls, key: str, text: str) -> Range | None:
        """None if the text is not meant as a range."""
        if not (match := _RANGE.fullmatch(text)):
            return None
        log, whole = bool(match[1]), match[2] == "int"
        try:
            low, high = map(float, match[3].split(","))
        except ValueError:
            low = high = math.nan
        if not (0 if log else -math.inf) < low < high < math.inf or (whole and (low % 1 or high % 1)):
            numbers = f"{'positive ' if log else ''}{'whole ' if whole else ''}numbers"
            raise ConfigError(f"{key}={text} needs two {numbers}, the lower first.")
        return cls(int(low), int(high), log, whole) if whole else cls(low, high, log, whole)


@dataclass(frozen=True)
class Space:
    fixed: Settings
    axes: dict[str, list[Any] | Range]

    @classmethod
    def from_words(cls, target: Settings, words: Iterable[str]) -> Space:
        fixed, axes = target, dict[str, list[Any] | Range]()
        for word in words:
            key, equals, text = word.partition("=")
            axes.pop(key, None)  # as for one run, the last word counts
            if found := Range.parse(key, text):
                axes[key] = found
            elif len(parts := split_values(text)) == 1:
                fixed = merge(fixed, from_keywords(dict([split_word(word)])))
            elif not all(map(str.strip, parts)):
                raise ConfigError(f"One of the values of {key} is empty. Remove the stray comma, or write null.")
            else:
                axes[key] = [split_word(f"{key}{equals}{part}")[1] for part in parts]
        return cls(fixed, axes)

    @classmethod
    def from_values(cls, fixed: Settings, values: Mapping[str, Any]) -> Space:
        axes: dict[str, list[Any] | Range] = {}
        for key, given in values.items():
            if isinstance(given, str) and (found := Range.parse(key, given)):
                axes[key] = found
            elif isinstance(given, Iterable) and not isinstance(given, str | Mapping):
                axes[key] = given.tolist() if hasattr(given, "tolist") else list(given)
            if not axes.get(key):
                raise ConfigError(f'{key} needs a list of values, or a range such as "loguniform(1e-4,1e-2)".')
        return cls(fixed, axes)

    def grid(self) -> list[Point]:
        """The seed changes slowest, so that a sweep which is cut short has tried every setting."""
        lists = {}
        for key, axis in sorted(self.axes.items(), key=lambda item: item[0] != "seed"):
            if isinstance(axis, Range):
                raise ConfigError(f"{key} is a range, which needs a search. Add --trials N, or trials= from Python.")
            lists[key] = axis
        if (count := math.prod(map(len, lists.values()))) > _MOST_RUNS:
            raise ConfigError(f"The grid has {count:,} runs, and the limit is {_MOST_RUNS:,}. Search with --trials N.")
        return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]

    def extremes(self) -> list[Point]:
        """Points that between them have each listed value, and both ends of each range."""
        values = {key: [axis.low, axis.high] if isinstance(axis, Range) else axis for key, axis in self.axes.items()}
        first = {key: options[0] for key, options in values.items()}
        return [first, *({**first, key: value} for key, options in values.items() for value in options[1:])]

    def settings(self, point: Point) -> Settings:
        return merge(self.fixed, from_keywords(point))

    def config(self, point: Point) -> Config:
        return validate(self.settings(point))

    def stored(self, point: Point) -> Settings:
        """The settings that were given, as a file may hold them: with secrets masked and variables unexpanded."""
        return _only(to_plain(self.config(point)), self.settings(point))


def split_values(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{", "(")) - (token in ("]", "}", ")"))
        if token == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return parts


def _only(complete: Settings, given: Settings) -> Settings:
    return {
        key: _only(value, given[key]) if isinstance(value, dict) and isinstance(given[key], dict) else value
        for key, value in complete.items()
        if key in given
    }
