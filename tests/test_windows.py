"""Runs tests/windows with Windows CPython under Wine."""

import subprocess

import pytest

from tests.harness import ROOT, lacking


@pytest.mark.timeout(1200)
def test_under_wine():
    if not (ROOT / "build/wine/ready").exists():
        lacking("Windows Python under Wine: run `.ci/wine setup`")
    command = [ROOT / ".ci/wine", "python", "-m", "pytest", "-n0", "-pno:cacheprovider", "tests/windows"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
