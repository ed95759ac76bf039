"""Every test runs in a folder of its own, and fails if it leaves a process, thread or descriptor behind."""

import compileall
import gc
import os
import threading
import uuid

import psutil
import pytest
from hypothesis import settings

from tests.harness import ROOT, TAG, Cli, eventually, tagged

os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or ONNX Runtime reports its use over the network
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run every test")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # with PYTHONDONTWRITEBYTECODE set, each child would compile it anew
        compileall.compile_dir(ROOT / "asyncrl", quiet=2)
    elif os.name == "posix":
        # Linux shares the CPU equally among sessions, and each child of a run has its own. In a single one, all the
        # tests and their supervisors together would get no more than one env worker does.
        os.setsid()


def pytest_collection_modifyitems(items):
    first_cases = {}
    for item in items:
        if item.get_closest_marker("slow_after_first") and first_cases.setdefault(item.function, item) is not item:
            item.add_marker("slow")


def pytest_runtest_setup(item):
    too_slow = item.get_closest_marker("slowest") or (item.get_closest_marker("slow") and not os.environ.get("CI"))
    if too_slow and not item.config.getoption("--slow"):
        pytest.skip("slow; pass --slow")


@pytest.fixture(autouse=True)
def nothing_left(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(TAG, tag := uuid.uuid4().hex)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    threads = set(threading.enumerate())
    yield
    try:
        eventually(lambda: not tagged(tag), timeout_s=5, what="the test's processes to end")
    finally:
        for process in tagged(tag):
            process.kill()
    assert {thread for thread in threading.enumerate() if thread.name.startswith("asyncrl")} <= threads


@pytest.fixture
def descriptors():
    """Counts this process's open descriptors."""

    def count():
        gc.collect()
        return psutil.Process().num_fds()

    return count


@pytest.fixture
def cli(tmp_path):
    with Cli(tmp_path) as commands:
        yield commands
