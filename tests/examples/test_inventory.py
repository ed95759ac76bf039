"""The inventory example, from its curriculum to its served policy."""

import re
import subprocess
import sys

import pytest

from tests.harness import ROOT, need


@pytest.mark.slowest
@pytest.mark.timeout(600)
def test_it_climbs_its_levels_adapts_and_beats_the_reorder_rule():
    need("onnxruntime")
    done = subprocess.run([sys.executable, ROOT / "examples/inventory/train.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"Level (\d)", done.stdout) == ["1", "2"]
    costs = re.findall(r"the policy costs (\d+), .* costs (\d+)", done.stdout)
    assert len(costs) == 2 and all(int(learned) < 0.8 * int(classic) for learned, classic in costs), done.stdout
    before, after = map(int, re.findall(r"from (\d+) to (\d+)", done.stdout)[0])
    assert after < 0.8 * before
