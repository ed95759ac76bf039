"""The trading example, against a real PostgreSQL server that locks, restarts and runs out of connections."""

import os
import subprocess
import sys

import pytest

from tests.examples.common import ENDLESS, EXAMPLES, learns
from tests.examples.postgres import Postgres
from tests.faults.common import source_line
from tests.harness import Cli, alive

pytestmark = pytest.mark.xdist_group("trading")
CONFIG = EXAMPLES / "trading/config.yaml"


def environment(dsn):
    return {**os.environ, "PRICES_DSN": dsn}


@pytest.fixture(scope="module")
def database():
    with Postgres() as server:
        server.create()
        subprocess.run([sys.executable, EXAMPLES / "trading/fill.py"], env=environment(server.dsn()), check=True)
        yield server


def test_too_few_connections_end_the_run_at_start(database, cli):
    with database.connect() as connection:
        connection.execute("CREATE ROLE rationed LOGIN CONNECTION LIMIT 3; GRANT SELECT ON prices TO rationed")
    run = cli.run(CONFIG, "workers.count=1", env=environment(database.dsn("rationed")), code=1)
    error = run.summary["error"]
    assert 'too many connections for role "rationed"' in error["message"]
    assert "Only 3 of 8 envs started" in error["advice"] and "psycopg.connect(" in source_line(error["where"])
    assert error["report"] in run.stderr and run.summary["steps"] == 0


@pytest.fixture(scope="module")
def run(database, tmp_path_factory):
    deadlines = ("workers.step_timeout_s=3", "workers.reset_timeout_s=3")
    with Cli(tmp_path_factory.mktemp("trading")) as cli:
        live = cli.start(CONFIG, *ENDLESS, *deadlines, env=environment(database.dsn()))
        live.training()
        yield live
        live.stop()


def test_it_learns_to_follow_the_trend(run):
    # Guessing earns 0. Following the last move earns 32 days x 0.8 x the mean move of 0.8%, which is 20 before fees.
    assert learns(run, 12, within_steps=20_000)


def test_a_held_lock_is_reported_at_the_query_and_training_goes_on_after_it(database, run):
    before, seen = run.training(), len(run.events("fault"))
    with database.connect() as connection:
        connection.execute("LOCK TABLE prices")
        fault = run.event("fault", after=seen)
    assert fault["kind"] == "hang" and "timed out after 3 s" in fault["message"]
    assert "market.py" in fault["where"] and "execute(QUERY" in source_line(fault["where"])
    assert "execute(QUERY" in fault["report"] and fault["pid"] in [worker["pid"] for worker in before["workers"]]
    after = run.training()
    assert fault["pid"] not in [worker["pid"] for worker in after["workers"]] and not alive(fault["pid"])
    assert fault["report"] in run.stderr


def test_a_restart_of_the_server_is_survived(database, run):
    before, seen = run.training(), len(run.events("fault"))
    database.stop()
    database.start()
    fault = run.event("fault", after=seen)
    assert "psycopg" in fault["message"] and "execute(QUERY" in source_line(fault["where"])

    def first_phases():
        phases = {fault["env"]: fault["phase"] for fault in reversed(run.events("fault")[seen:])}
        return len(phases) == 4 and list(phases.values())

    # An env whose next query was that of a reset has no episode to lose.
    phases = run.wait_for(first_phases, "a fault in each env")
    assert set(phases) <= {"step", "reset"}
    run.until(lambda status: status["episodes_cut"] >= before["episodes_cut"] + phases.count("step"))
    assert run.training()["learner"]["pid"] == before["learner"]["pid"]
    with database.connect() as connection:
        query = (
            "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )
        run.wait_for(lambda: connection.rollback() or connection.execute(query).fetchone() == (4,), "4 connections")
