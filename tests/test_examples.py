"""The small examples, run as their docstrings say."""

import subprocess
import sys

from tests.harness import ROOT


def test_embed_trains_the_corridor_and_walks_it():
    done = subprocess.run([sys.executable, ROOT / "examples/embed.py"], capture_output=True, text=True)
    assert "Reached position 10 in 10 steps" in done.stdout, done.stderr
