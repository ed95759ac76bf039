"""The dashboard in a browser: on a run's own server, under a host's prefix, and on the board."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.faults.common import CENTRAL
from tests.faulty import MARKUP, order
from tests.harness import QUICK, ROOT, env, eventually, fetch, need
from tests.swept import write_run

pytestmark = pytest.mark.xdist_group("dashboard")
PHONE = {"width": 360, "height": 700}
TABS = ("Events", "Processes", "Settings", "Curves")


@pytest.fixture
def expect():
    need("playwright")
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect


@pytest.fixture
def page(expect):
    """Fails on a script error, on markup from a run, and on a request that leaves loopback or shows the token."""
    need(program="chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url.partition("#")[0]))
        page.on("pageerror", errors.append)
        yield page
        assert not errors and page.locator("img").count() == 0
        assert all(url.startswith(("http://127.0.0.1:", "data:")) and "token=" not in url for url in requests)


def start_board(cli, folder):
    board = subprocess.Popen([sys.executable, "-m", "asyncrl", "board", folder], stdout=subprocess.PIPE, text=True)
    cli.enter_context(board)
    cli.callback(board.terminate)
    return board.stdout.readline().strip()


def open_run(page, run):
    page.goto("{url}/#token={token}".format(**run.address))


def tab(page, name):
    page.get_by_role("tab", name=name).click()


def change(page, key, value):
    tab(page, "Settings")
    page.get_by_label(f"New {key}", exact=True).fill(value)
    page.keyboard.press("Enter")


def fits_a_phone(page):
    heights = page.locator("button:visible:not(.plain)").evaluate_all("all => all.map(one => one.offsetHeight)")
    return page.evaluate("() => document.documentElement.scrollWidth") <= PHONE["width"] and min(heights) >= 44


def values_at_the_end(page, metric):
    area = page.locator(f"figure[data-metric='{metric}']")
    area.scroll_into_view_if_needed()
    box = (plot := area.locator(".u-over")).bounding_box()
    plot.hover(position={"x": box["width"] - 2, "y": 20})
    return area.locator(".tip")


def test_a_live_run_is_shown_and_steered_on_a_phone_until_it_is_stopped(cli, page, expect):
    run = cli.start(*CENTRAL, "total_steps=1e9", "env.kwargs.delay_s=0.001")
    page.set_viewport_size(PHONE)
    url, token = run.address.values()
    for fragment, heading in (("", "needs a token"), ("#token=cut%2", "token is wrong")):
        page.goto(f"{url}/{fragment}")
        expect(page.locator("#token")).to_contain_text(heading)
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    expect(page.locator("#state")).to_have_text("running")
    expect(values_at_the_end(page, "entropy")).to_contain_text("step")

    for index in (0, 1):
        order(cli.folder, "step markup", index)
        run.event("fault", after=index)
    run.wait_for(lambda: "\\x1b]0;title\\x07" in run.stderr)
    tab(page, "Events")
    expect(page.locator("#faults summary")).to_contain_text("2 \N{MULTIPLICATION SIGN} worker 0, worker 1")
    page.locator("#faults").get_by_text(MARKUP).first.click()
    expect(page.locator("#faults details[open] pre")).to_contain_text("faulty.py")

    order(cli.folder, "step crawl always", 1)
    tab(page, "Processes")
    expect(page.locator("#limit")).to_contain_text("envs of worker 1 are much slower")
    page.get_by_text("Show where each process is").click()
    expect(page.locator("#stacks summary", has_text="worker 1")).to_be_visible()
    (cli.folder / "order-1").unlink()

    change(page, "algo.entropy_weight", "lots")
    expect(page.locator("#notice")).to_contain_text("should be a number")
    change(page, "algo.entropy_weight", "2e-2")
    expect(page.locator("#live tr", has_text="entropy_weight")).to_contain_text("0.02")
    expect(page.locator("#notice")).to_be_in_viewport()
    questions = []
    page.once("dialog", lambda dialog: (questions.append(dialog.message), dialog.dismiss()))
    change(page, "total_steps", "120")
    for state in ("paused", "running"):
        page.click("#pause")
        expect(page.locator("#state")).to_have_text(state)
    assert "can end the run" in questions[0] and run.status()["total_steps"] == 10**9
    for name in TABS:
        tab(page, name)
        assert fits_a_phone(page), name

    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#stop")
    steps = run.end(0).summary["steps"]
    expect(page.locator("#state")).to_have_text("stopped")
    expect(page.locator("#outcome")).to_have_text(f"Stopped on request. The last checkpoint is from step {steps:,}.")
    expect(page.locator("header button")).to_have_count(0)
    assert all(row["steps_per_s"] > 0 for row in run.metrics)


@pytest.mark.slow
def test_what_is_pending_stale_and_lost_is_shown_until_the_run_fails(cli, page, expect):
    run = cli.start(*CENTRAL, "total_steps=1e9", "workers.max_restarts=0", "workers.step_timeout_s=12")
    learner = run.training()["learner"]["pid"]
    open_run(page, run)
    page.click("#checkpoint")
    expect(page.locator("#notice")).to_contain_text("Saved as step-")
    run.training()
    run.kill(learner, signal.SIGSTOP)
    page.click("#checkpoint")
    expect(page.locator("#notice")).to_have_text("Writing a checkpoint… 1 s")
    run.kill(learner)
    expect(page.locator("#tiles")).to_contain_text(f"{run.event('restored')['steps_lost']:,}steps lost")

    run.process.send_signal(signal.SIGSTOP)
    expect(page.locator("#state")).to_have_text("silent")
    expect(page.locator("#pause")).to_be_disabled()
    run.process.send_signal(signal.SIGCONT)
    expect(page.locator("#state")).to_have_text("running")

    order(cli.folder, "step sleep")
    expect(page.locator("#recent summary")).to_contain_text("faulty.py:")
    expect(page.locator("#state")).to_have_text("failed")
    expect(page.locator("#error pre")).to_have_text(run.end(1).summary["error"]["report"])


@pytest.mark.slow
def test_a_run_is_steered_from_the_board_and_both_pages_see_it_finish(cli, page, expect):
    run = cli.start(env("Plain"), *QUICK, "algo={name: dqn}", "env.kwargs.delay_s=0.002", dir="runs/first")
    run.until(lambda status: status["steps"])
    open_run(own := page.context.browser.new_page(), run)
    expect(own.locator("#state")).to_have_text("running")
    page.goto(start_board(cli, "runs"))
    page.get_by_role("link", name="first").click()
    page.once("dialog", lambda dialog: dialog.accept())
    tab(page, "Settings")
    expect(page.locator("#live")).not_to_contain_text("entropy_weight")  # DQN has none
    change(page, "total_steps", "1")
    for view in (own, page):
        expect(view.locator("#state")).to_have_text("finished")
        expect(view.locator("#tiles")).to_contain_text(f"{run.end(0).summary['steps']:,}of 1 steps")


@pytest.mark.slow
def test_the_page_works_under_a_prefix_of_a_host(cli, page, expect):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, ROOT / "examples/service.py", str(port)]
    host = cli.enter_context(subprocess.Popen(command, env={**os.environ, "ASYNCRL_TOKEN": "a&b%"}))
    cli.callback(host.terminate)

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    eventually(listens)
    url = f"http://127.0.0.1:{port}/runs/first"
    assert fetch(url, "a&b%", "POST")[0] == 201
    page.goto(f"{url}/#token=a%26b%25")
    expect(page.locator("figure[data-metric=return_mean] canvas")).to_be_visible()
    page.click("#pause")
    expect(page.locator("#state")).to_have_text("paused")


def test_the_board_compares_runs_and_shows_those_that_have_ended(cli, page, expect):
    for seed in (1, 2, 3):
        write_run(f"runs/low-{seed}", [10_000, 10_000 + seed], seed=seed, **{"algo.lr": 0.1})
    secret = {"env.kwargs.password": "hunter22", "env.kwargs.title": MARKUP}
    events = [{"event": "outage", "message": "2 of 4 envs are down.", "at_step": 100}]
    write_run("runs/long", range(20_000), events=events, seed=1, **{"algo.lr": 0.2, **secret})
    summary = json.loads(Path("runs/long/summary.json").read_text())
    worker = {"state": "stopped", "envs": 2, "share": 0.5, "restarts": 0}
    summary["workers"] = [{**worker, "id": 0, "node": "north"}, {**worker, "id": 5, "node": "south"}]
    Path("runs/long/summary.json").write_text(json.dumps({**summary, "elapsed_s": 620.9 * 3600}))
    (write_run("runs/broken", []) / "run.json").write_text("{")
    shutil.unpack_archive(ROOT / "tests/stored/format-1.zip", "runs/old")

    page.goto(address := start_board(cli, "runs"))
    expect(page.locator("#runs li")).to_have_count(11)
    expect(page.locator("#notice")).to_contain_text("run.json is damaged")
    page.get_by_label("Filter the runs").fill("low-")
    expect(page.locator("#ranking tbody td")).to_contain_text(["10,002", "10,000 to 10,004", "3"])
    expect(values_at_the_end(page, "return_mean")).to_contain_text("10,002± 2.5, n = 3")
    expect(page.get_by_label("Rank by")).to_have_value("return_mean")
    page.get_by_label("Average over seeds").uncheck()
    page.get_by_label("Compare low-2").uncheck()
    expect(page.locator("#ranking tbody tr")).to_contain_text(["low-3", "low-1"])
    page.get_by_label("Filter the runs").fill("")
    page.set_viewport_size(PHONE)
    assert fits_a_phone(page)

    page.get_by_role("link", name="long").click()
    expect(page.locator("#tiles")).to_contain_text("25 d 20 h")
    expect(values_at_the_end(page, "return_mean")).to_contain_text("step 1,9")
    with page.expect_response("**/curves?*from=*") as zoomed:
        plot = page.locator("figure[data-metric=return_mean] .u-over")
        plot.drag_to(plot, source_position={"x": 50, "y": 50}, target_position={"x": 60, "y": 50}, steps=3)
    steps = zoomed.value.json()["return_mean"]["x"]
    assert steps[1] - steps[0] <= 200 and steps[-1] - steps[0] < 200_000
    tab(page, "Processes")
    expect(page.locator("#processes tbody tr")).to_contain_text(["worker 0north", "worker 5south"])
    tab(page, "Events")
    expect(page.locator("#events")).to_contain_text("100outage2 of 4 envs are down.")
    tab(page, "Settings")
    expect(page.locator("#settings")).to_contain_text(f"env.kwargs.password<secret>env.kwargs.title{MARKUP}")
    page.go_back()
    page.get_by_role("link", name="old/ppo").click()
    expect(page.locator("#state")).to_have_text("finished")
    expect(values_at_the_end(page, "eval/return_mean")).to_contain_text("step 2,04897")

    url, _, token = address.partition("/#token=")
    run = f"{url}/runs/{fetch(f'{url}/view', token)[1]['runs'][0]['id']}"
    for route, method in (
        (f"{url}/view", "GET"),
        (f"{url}/comparison", "GET"),
        (f"{run}/curves", "GET"),
        (f"{run}/stop", "POST"),
    ):
        assert [fetch(route, offered, method)[0] for offered in (None, "wrong")] == [401, 401]
        assert fetch(route, token, method, headers={"Origin": "http://elsewhere.example"})[0] == 403
    assert fetch(f"{run}/stop", token, "POST")[0] == 409 and fetch(f"{url}/runs/long/view", token)[0] == 404
