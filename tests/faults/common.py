"""Runs of the faulty env, with every batch audited."""

from tests.harness import QUICK, env

FAULTY = (env("Faulty", "faulty"), *QUICK, f"algo.name={env('Disturbed', 'algorithms')}", "workers.count=2")
#: Central inference keeps torch out of the workers, so that a restart is quick.
CENTRAL = (*FAULTY, "workers.inference=central")
AWAITED = (
    env("make_awaited", "faulty"),
    f"algo.name={env('Audited', 'algorithms')}",
    "algo.epochs=1",
    "algo.rollout_steps=16",
)


def source_line(where):
    path, _, line = where.rpartition(":")
    with open(path) as file:  # noqa: PTH123
        return file.readlines()[int(line) - 1].strip()


def obeyed_at(folder):
    return float((folder / "obeyed").read_text())
