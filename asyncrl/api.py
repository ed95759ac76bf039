"""The Python interface. Importing it is quick: each function loads what it needs when it is called."""

import copy
import importlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asyncrl import extras
from asyncrl.errors import ConfigError

if TYPE_CHECKING:
    from asyncrl.config.sources import Settings, Target
    from asyncrl.context import Share
    from asyncrl.policy.saved import Policy
    from asyncrl.results.comparison import Score
    from asyncrl.run.run import Run
    from asyncrl.sweeps.sweep import Plan, Sweep

Folder = str | os.PathLike[str]


def start(
    target: Target | None = None,
    *,
    dir: Folder | None = None,
    resume: bool = False,
    progress: bool = False,
    **settings: Any,
) -> AbstractAsyncContextManager[Run]:
    """Run inside the caller's event loop, for the length of an `async with`. Leaving it checkpoints and stops.

    `target` is an env id, a YAML file, a callable that builds the env, or a `Config`. The other keywords are the
    top-level config keys. `progress` shows the run on stderr.
    """

    def read() -> Settings:
        from asyncrl.config.sources import from_keywords, from_target, merge

        return merge({} if target is None else from_target(target), from_keywords(settings))

    return launch(read, dir, resume, progress=progress, standalone=False)


def train(
    target: Target | None = None,
    *,
    dir: Folder | None = None,
    resume: bool = False,
    progress: bool = True,
    on_event: Callable[[dict[str, Any], Run], object] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Like `start`, but block until the run ends and return its last status. An interrupt checkpoints first.

    `on_event(event, run)`, plain or async, gets each event in turn, on the run's loop. If it raises, the run
    checkpoints and stops, and the error is raised here.
    """
    if on_event is not None:
        _check_callback(on_event)

    async def whole_run() -> dict[str, Any]:
        async with start(target, dir=dir, resume=resume, progress=progress, **settings) as run:
            if on_event is not None:
                await _relay_events(run, on_event)
            return await run.wait()

    return _block_on(whole_run)


def sweep(
    target: Target,
    values: Mapping[str, Any],
    *,
    dir: Folder,
    trials: int | None = None,
    parallel: int | None = None,
    metric: str = "return_mean",
    minimize: bool = False,
    progress: bool = True,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Train with every combination of `values`, or search among them with `trials`, and return the comparison.

    `values` has a list for each dotted key or, in a search, a range such as "loguniform(1e-4,1e-2)". The other
    keywords are settings of every run. The same call again continues. A run that fails gives a warning.
    """
    import warnings

    from asyncrl.config.sources import from_keywords, from_target, merge
    from asyncrl.sweeps.space import Space
    from asyncrl.sweeps.sweep import Plan

    space = Space.from_values(merge(from_target(target), from_keywords(settings)), values)
    plan = Plan(space, Path(dir).expanduser().absolute(), trials, parallel, metric, minimize)
    ended, scores = _block_on(lambda: run_sweep(plan, progress=progress, standalone=False))
    for name, report in ended.failures.items():
        warnings.warn(f"The run {name} failed. {report}", stacklevel=2)
    return [score.to_json() for score in scores]


def compare(
    *dirs: Folder, metric: str = "return_mean", minimize: bool = False, plot: Folder | None = None
) -> list[dict[str, Any]]:
    """An entry for each group of runs under `dirs` that differ only in their seed, best first."""
    from asyncrl.results import comparison

    figure = None if plot is None else Path(plot)
    scores = comparison.compare([Path(folder).expanduser() for folder in dirs], metric, minimize=minimize, plot=figure)
    return [score.to_json() for score in scores]


def evaluate(
    dir: Folder,
    target: Target | None = None,
    *,
    episodes: int | None = None,
    sample: bool = False,
    best: bool = False,
    video: Folder | None = None,
    against: Folder | Callable[..., Any] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Play whole episodes with a run's latest or best checkpoint, in a supervised process, and return the scores.

    It imports the env that the checkpoint names. `target` replaces that env; a lambda has to be passed again.
    With several agents, `against` is an opponent: "random", another run, or a script.
    """
    from asyncrl.cli.display.text import print_event
    from asyncrl.config.sources import fixed_player, from_keywords, from_target, merge
    from asyncrl.evaluation import standalone

    changes = merge({} if target is None else from_target(target), from_keywords(settings))
    if episodes is not None:
        changes = merge(changes, {"eval": {"episodes": episodes}})
    opponent = fixed_player(against, Path.cwd())
    film = None if video is None else Path(video)
    return _block_on(
        lambda: standalone.evaluate(
            Path(dir), changes, best=best, sample=sample, video=film, listener=print_event, against=opponent
        )
    )


def load_policy(
    dir: Folder,
    *,
    best: bool = False,
    trust_code: bool = False,
    encoder: str | Callable[..., Any] | None = None,
    agent: str | None = None,
) -> Policy:
    """The policy in a run directory or a checkpoint file, on the CPU.

    No code from the checkpoint runs, except that `trust_code` allows importing the `model.encoder` that it names.
    `encoder` supplies that callable directly. `agent` picks one agent's policy from a run with several.
    """
    import warnings

    from asyncrl.policy.agents import policy_in
    from asyncrl.storage import checkpoints
    from asyncrl.storage.origin import relocated

    checkpoint, damaged = checkpoints.find(Path(dir), best=best)
    for problem in damaged.values():
        warnings.warn(f"{problem}. The previous checkpoint is used.", stacklevel=2)
    return policy_in(relocated(checkpoint)[0], agent, trust_code=trust_code, encoder=encoder)


def export(
    dir: Folder,
    file: Folder,
    *,
    best: bool = False,
    trust_code: bool = False,
    encoder: str | Callable[..., Any] | None = None,
    agent: str | None = None,
) -> dict[str, list[str]]:
    """Write the policy that `load_policy` would give as one ONNX file. Returns the names of its inputs and outputs."""
    path = onnx_path(file)
    from asyncrl.policy.export import export as write

    return write(load_policy(dir, best=best, trust_code=trust_code, encoder=encoder, agent=agent), path)


def onnx_path(file: Folder) -> Path:
    """Refuse an export that could not be written, before torch is loaded for it."""
    extras.require("onnx")
    if (path := Path(file)).suffix != ".onnx" or not path.parent.is_dir():
        raise ConfigError(f"{file} should end in .onnx, and be in a folder that exists.")
    return path


@asynccontextmanager
async def launch(
    settings: Callable[[], Settings],
    folder: Folder | None,
    resume: bool,
    *,
    progress: bool,
    standalone: bool,
    share: Share | None = None,
) -> AsyncIterator[Run]:
    """What `start` and the command line share. A `standalone` run serves HTTP by default and prints its failure."""
    await _import("asyncrl.run.opening")
    await _import("asyncrl.collection.cluster.pool")  # which leaves importing Ray to a child
    from asyncrl.collection.cluster.pool import pool_for
    from asyncrl.run.opening import open_run

    @asynccontextmanager
    async def front_ends(run: Run) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if standalone if run.config.is_auto("http.enabled") else run.config.http.enabled:
                await stack.enter_async_context((await _import("asyncrl.http.server")).serving(run))
            if progress:
                display = await _import("asyncrl.cli.display.progress")
                await stack.enter_async_context(display.showing(run, report_failure=standalone))
            yield

    async with open_run(settings, None if folder is None else Path(folder), resume, front_ends, pool_for, share) as run:
        yield run


def _check_callback(on_event: Callable[..., object]) -> None:
    from asyncrl.references import signature

    try:
        with suppress(ValueError):  # a builtin may have no signature
            signature(on_event, follow_wrapped=False).bind({}, None)
    except TypeError as error:
        raise ConfigError(f"on_event must be a function of (event, run): {error}.") from None


async def _relay_events(run: Run, on_event: Callable[[dict[str, Any], Run], object]) -> None:
    from asyncrl.errors import NotRunning

    async for event in run.events():
        try:
            # A copy, as the run's own records may share parts of the event.
            if isinstance(result := on_event(copy.deepcopy(event), run), Awaitable):
                await result
        except NotRunning:  # a callback cannot know that the event which it answers was among the last
            if not run.lifetime.ending:
                raise


async def run_sweep(plan: Plan, *, progress: bool, standalone: bool) -> tuple[Sweep, list[Score]]:
    """What `sweep` and the command line share."""
    from asyncrl.cli.display.sweep import showing
    from asyncrl.sweeps.sweep import Sweep

    def resume(settings: Callable[[], Settings], folder: Path, share: Share) -> AbstractAsyncContextManager[Run]:
        return launch(settings, folder, True, progress=False, standalone=standalone, share=share)

    async with AsyncExitStack() as stack:
        runs = stack.enter_context(closing(Sweep(plan, resume)))
        if progress:
            await stack.enter_async_context(showing(runs))
        return runs, await runs.run()


async def _import(name: str) -> Any:
    """Import on a thread: it takes long enough to stall the caller's loop."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread:
        return await asyncio.get_running_loop().run_in_executor(thread, importlib.import_module, name)


def _block_on[T](work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run a coroutine on a thread with a loop of its own, since a notebook's thread already has one running."""
    import asyncio
    import threading

    loop = asyncio.new_event_loop()
    task, ended = loop.create_task(work()), threading.Event()

    def drive() -> None:
        with closing(loop):
            loop.run_until_complete(asyncio.wait([task]))
            loop.run_until_complete(loop.shutdown_asyncgens())
        ended.set()

    thread = threading.Thread(target=drive, name="asyncrl", daemon=True)
    thread.start()
    try:
        while not ended.wait(0.2):
            pass
    except BaseException:
        with suppress(RuntimeError):  # the loop has just closed
            loop.call_soon_threadsafe(task.cancel)
        ended.wait()
        raise
    thread.join()
    return task.result()
