"""`asyncrl check`."""

import pytest

from tests.faulty import order
from tests.harness import env


def test_a_sound_env_gets_a_report(cli):
    report = cli("check", "CartPole-v1").stdout
    for expected in ("Box(4,) float32", "no fault in 2,000", "the same seed repeats", " µs", "MB", "workers.count="):
        assert expected in report
    assert not list(cli.folder.iterdir())


def test_findings_follow_the_env(cli):
    found = cli.json("check", env("GlobalNoise"), "env.kwargs={length: null, reward: 0, delay_s: 0.005}", "--steps", 30)
    assert found["seeding"] == "global" and found["timing"]["wall_s"] >= 0.005 and len(found["notes"]) == 2
    assert found["suggested"]["workers.count"] == 16 and "env.max_episode_steps" not in found["suggested"]
    assert "If none ever does, set env.max_episode_steps" in found["notes"][0]
    assert cli.json("check", env("Counting", "counting"))["seeding"] == "differs"


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("step nan", "observation[5] is NaN"),
        ("reset segfault", "SIGSEGV"),
        ("step native", "PyDLL"),
        ("close raise", "env.close()"),
    ],
)
def test_a_fault_is_reported_under_the_same_supervision(cli, given, expected):
    order(cli.folder, given)
    words = ("check", env("Faulty", "faulty"), "workers.step_timeout_s=2", "--steps", 20)
    stderr = cli(*words, code=1).stderr
    assert expected in stderr and "faulty.py" in stderr


def test_breakpoint_works_in_process(cli):
    (cli.folder / "mine.py").write_text(
        "import gymnasium\ndef make(answer=21):\n    breakpoint()\n    return gymnasium.make('CartPole-v1')\n"
    )
    output = cli("check", "mine:make", "--in-process", input="p answer * 2\nc\n").stdout
    assert "(Pdb) 42" in output and "no fault" in output
