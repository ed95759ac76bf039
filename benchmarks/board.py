"""How soon the board opens on 200 runs, one of them of a million updates, and how much memory it takes.

python -m benchmarks.board
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from playwright.sync_api import sync_playwright

import asyncrl

RUNS, UPDATES, MOST_UPDATES = 200, 1000, 1_000_000


def write_runs(folder):
    """Copies of one real run, each with a learning rate of its own and made-up returns."""
    asyncrl.train("CartPole-v1", dir=(real := folder / "real"), total_steps=2000, seed=0, progress=False)
    row = json.loads((real / "metrics.jsonl").read_text().splitlines()[-1])
    rest = json.dumps({key: x for key, x in row.items() if key not in ("steps", "elapsed_s", "return_mean")})[1:]
    for number in range(RUNS):
        run = shutil.copytree(real, folder / "runs" / f"run-{number}")
        settings = (real / "config.yaml").read_text()
        (run / "config.yaml").write_text(settings.replace(" lr: 0.001", f" lr: {random.random() / 100}"))
        with (run / "metrics.jsonl").open("w") as file:
            for update in range(1, 1 + (MOST_UPDATES if number == RUNS - 1 else UPDATES)):
                value = update**0.5 + random.random()
                file.write(f'{{"steps": {1024 * update}, "elapsed_s": {update / 10}, "return_mean": {value}, {rest}\n')
        (run / "summary.json").touch()


def measure(folder, page):
    def lap(what, selector):
        nonlocal began
        page.wait_for_selector(selector)
        memory_mb = psutil.Process(board.pid).memory_info().rss / 2**20
        heap_mb = page.evaluate("() => performance.memory.usedJSHeapSize") / 2**20
        print(f"{what}: {time.monotonic() - began:.2f} s; server {memory_mb:.0f} MB, page {heap_mb:.0f} MB")
        began = time.monotonic()

    began = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "asyncrl", "board", folder], stdout=subprocess.PIPE, text=True
    ) as board:
        try:
            page.goto(board.stdout.readline().strip())
            lap("from the command to the first curves", "canvas")
            page.get_by_role("button", name="All").click()
            lap(f"all {RUNS} runs overlaid", f"#ranking tbody tr:nth-child({RUNS})")
            page.get_by_role("link", name=f"run-{RUNS - 1}").click()
            lap("the long run", "#tiles >> xpath=ancestor::main >> canvas")
        finally:
            board.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        write_runs(Path(scratch))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(3):
            measure(Path(scratch, "runs"), browser.new_page())
