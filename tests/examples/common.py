"""What the tests of the examples share."""

from tests.harness import ROOT

EXAMPLES = ROOT / "examples"
#: A run that goes on until it is stopped. Central inference keeps torch out of the workers, so that a restart is quick.
ENDLESS = ("env.count=4", "workers.count=2", "workers.inference=central", "algo.rollout_steps=64", "total_steps=1e9")


def learns(run, target, within_steps):
    """Whether the mean return reaches the target in so many steps, however long they take."""

    def reached():
        return [row["steps"] for row in run.metrics if (row["return_mean"] or 0) >= target]

    run.until(lambda status: reached() or status["steps"] > 2 * within_steps)
    return any(steps <= within_steps for steps in reached())
