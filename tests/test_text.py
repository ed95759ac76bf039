"""Texts that differ reach the policy as different codes, or the user hears that they were cut."""

import string
import zlib

import numpy as np
import pytest
from gymnasium import spaces

from asyncrl.envs.describe import describe
from asyncrl.envs.observations import Observations
from asyncrl.envs.spaces import Spaces
from asyncrl.envs.text import TextCut
from tests.harness import QUICK


def codes(text, max_length=20, edition=2):
    observation = describe(spaces.Text(max_length), "observation", edition)
    described = Spaces({"observation": observation, "action": describe(spaces.Discrete(2), "action"), "mask": None})
    rows = described.new_rows(1)
    Observations(described).write(text, rows, 0)
    return tuple(rows[0][0])


def test_each_sign_number_and_capital_counts():
    parts = [*string.punctuation, *map(str, range(1000)), "k", "K"]
    assert len({codes(f"7 {part} 3") for part in parts}) == len(parts)


def test_the_last_word_of_a_text_that_fits_its_space_counts():
    assert len({codes("+" * 250 + word, 256) for word in ("left", "right")}) == 2


def test_a_stored_policy_keeps_its_codes():
    expected = [1 + zlib.crc32(word) % 2047 for word in (b"add", b"7", b"3")]
    assert codes("Add 7 + 3", 500, edition=1) == (*expected, *np.zeros(29))


def test_a_text_that_is_cut_is_reported(cli):
    with pytest.warns(TextCut, match="first 32 tokens.*max_length"):
        codes("word " * 33)
    (cli.folder / "essay.py").write_text(
        "import gymnasium\n"
        "class Essay(gymnasium.Env):\n"
        "    observation_space, action_space = gymnasium.spaces.Text(9000), gymnasium.spaces.Discrete(2)\n"
        "    def reset(self, seed=None): return 'so ' * 300, {}\n"
        "    def step(self, action): return 'end', 0, True, False, {}\n"
    )
    assert cli.run("essay.py:Essay", *QUICK, "total_steps=32").stderr.count("only its first 256 tokens") == 1
