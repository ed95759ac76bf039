"""Reading the YAML that people write."""

import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from asyncrl.errors import ConfigError

MOST_BYTES, MOST_DEPTH, MOST_VALUES = 200_000, 32, 100_000
TUPLE = "!tuple"
#: Words that YAML reads as text, though they are mostly meant as the value beside them.
MISLEADING = {
    spelling: meant
    for word, meant in (("no", "false"), ("off", "false"), ("yes", "true"), ("on", "true"))
    for spelling in (word, word.title(), word.upper())
} | {"None": "null"}


class Key(str):
    """A key that remembers where it was written, until the settings are validated."""

    place: str


class _Constructor(SafeConstructor):
    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, TypeError) as error:  # such as a date in month 13
            raise ConstructorError(problem=f"cannot read this value: {error}", problem_mark=node.start_mark) from None


_Constructor.add_constructor(TUPLE, lambda constructor, node: tuple(constructor.construct_sequence(node, deep=True)))


def read_file(path: Path, *, limited: bool) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1 if limited else -1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if limited and len(content) > MOST_BYTES:
        raise ConfigError(f"{path} is over {MOST_BYTES:,} bytes, the limit for settings. Let the env read large data.")
    return read(content, str(path), limited=limited)


def read(content: bytes | str, source: str, *, limited: bool = True, key: str = "") -> Any:
    """Only a file's keys, which come as bytes, remember their lines. `key` is the setting that `content` is for."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        if (root := yaml.compose(content)) is None:
            return None
        if limited:
            _check(root, source)
            _refuse_misleading(root, key)
        value = yaml.constructor.construct_document(root)
    except RecursionError:
        raise ConfigError(f"{source} is nested more than {MOST_DEPTH} deep.") from None
    except ReaderError as error:
        decoded = error.encoding == "unicode" and isinstance(content, bytes)  # then the position counts characters
        before = content.decode(errors="replace")[: error.position] if decoded else content[: error.position]  # type: ignore[union-attr]
        line = (before if isinstance(before, str) else before.decode("latin-1")).count("\n") + 1
        raise ConfigError(f"{source} is not valid YAML: line {line} is not UTF-8 text ({error.reason}).") from None
    except (YAMLError, AssertionError, TypeError) as error:
        reason = str(error).partition("To suppress this check")[0].strip()
        named = reason.replace("<byte string>", source).replace("<unicode string>", source)
        raise ConfigError(f"{source} is not valid YAML:\n{named}") from None
    return _located(value, root, Path(source).name) if isinstance(content, bytes) else value


def _check(root: Node, source: str) -> None:
    """With aliases followed, as a few lines of them can stand for billions of values."""
    pending, values = [(root, 0)], 0
    while pending:
        (node, depth), values = pending.pop(), values + 1
        if depth > MOST_DEPTH or values > MOST_VALUES:
            problem = (
                f"is nested more than {MOST_DEPTH} deep" if depth > MOST_DEPTH else f"has over {MOST_VALUES:,} values"
            )
            raise ConfigError(f"{source} {problem}, counting what aliases stand for (line {node.start_mark.line + 1}).")
        if isinstance(node, ScalarNode):
            if not node.style and re.search("(^|[:-])\xa0|\xa0$", node.value):  # as pasted from a web page
                line = node.start_mark.line + 1
                raise ConfigError(
                    f"{source} has a no-break space on line {line}. Type a plain space, or quote the text."
                )
        else:
            pending += [(part, depth + 1) for item in node.value for part in (item if type(item) is tuple else [item])]


def _refuse_misleading(node: Node, key: str) -> None:
    """Every other setting has a type, but nothing else would catch `render: no` among the env's arguments."""
    if isinstance(node, MappingNode):
        for name, below in node.value:
            _refuse_misleading(below, f"{key}.{name.value}".lstrip("."))
    elif isinstance(node, SequenceNode):
        for index, below in enumerate(node.value):
            _refuse_misleading(below, f"{key}.{index}")
    elif isinstance(node, ScalarNode) and node.value in MISLEADING and not node.style and "kwargs" in key.split("."):
        raise ConfigError(
            f"{key}: {node.value} would reach the env as text, which Python takes for true. Write "
            f"""{MISLEADING[node.value]}, or for the text "{node.value}" in quotes (in a shell, '"{node.value}"')."""
        )


def _located(value: Any, node: Node, name: str) -> Any:
    if not isinstance(value, dict) or not isinstance(node, MappingNode):
        return value
    written, located = {key.value: (key, below) for key, below in node.value if isinstance(key, ScalarNode)}, {}
    for key, below in value.items():
        if isinstance(key, str) and key in written:
            below, key = _located(below, written[key][1], name), Key(key)
            key.place = f"{name}, line {written[key][0].start_mark.line + 1}"
        located[key] = below
    return located


def take_places(settings: Any, places: dict[tuple[Any, ...], str], path: tuple[Any, ...] = ()) -> Any:
    """The settings with plain keys. Where each was written goes into `places`."""
    if type(settings) is not dict or len(path) > MOST_DEPTH:
        return settings
    places |= {(*path, key): key.place for key in settings if isinstance(key, Key)}
    return {str(k) if isinstance(k, Key) else k: take_places(v, places, (*path, k)) for k, v in settings.items()}
