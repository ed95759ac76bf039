"""Text as a row of codes, which are the same in every process."""

import re
import string
import warnings
import zlib
from functools import lru_cache

import numpy as np

from asyncrl.rollout.data import Array

VOCABULARY = 2048
FEWEST_TOKENS, _USUAL_TOKENS, _MOST_TOKENS = 32, 64, 256
_TOKEN, _WORD = re.compile(r"[^\W\d]+|\S"), re.compile(r"\w+")
_SIGNS = frozenset(string.punctuation)


class TextCut(UserWarning):
    """A text had more tokens than the policy reads."""


def tokens_for(max_length: int | None) -> int:
    """Room for any text of that many characters, up to a limit. A power of two, so that near lengths agree."""
    if max_length is None:
        return _USUAL_TOKENS
    return min(max(FEWEST_TOKENS, 1 << (int(max_length) - 1).bit_length()), _MOST_TOKENS)


@lru_cache(maxsize=4096)
def codes(text: str, count: int, with_signs: bool, name: str) -> Array:
    """A token is a word, a digit or a sign. Without `with_signs`, only words count, in lower case. 0 pads."""
    tokens = _TOKEN.findall(text) if with_signs else _WORD.findall(text.lower())
    if len(tokens) > count:
        advice = "Shorten it, or put what matters first."
        if with_signs and count < _MOST_TOKENS:
            advice = f"Declare it as a Text space with a larger max_length, which gives up to {_MOST_TOKENS}."
        warnings.warn(f"{name} was cut: the policy reads only its first {count} tokens. {advice}", TextCut, 1)
    row = np.zeros(count, np.int16)
    row[: len(tokens)] = [_code(token, with_signs) for token in tokens[:count]]
    return row


def _code(token: str, with_signs: bool) -> int:
    if with_signs and token in _SIGNS:  # hashed, two of them would share a code
        return ord(token)
    return 1 + zlib.crc32(token.encode(errors="surrogatepass")) % (VOCABULARY - 1)
