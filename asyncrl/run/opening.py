"""The scope that owns a run."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any

from asyncrl.collection.placement import with_env_count
from asyncrl.collection.pool import Pool
from asyncrl.config.sources import Settings
from asyncrl.context import Context, Share
from asyncrl.errors import CheckpointError, Fault, RunFailed
from asyncrl.run.run import Run
from asyncrl.run.training import Training
from asyncrl.storage.directory import RunDirectory
from asyncrl.storage.locking import LockedDirectory, lock_directory

FrontEnds = Callable[[Run], AbstractAsyncContextManager[object]]


@asynccontextmanager
async def open_run(
    settings: Callable[[], Settings],
    folder: Path | None,
    resume: bool,
    front_ends: FrontEnds,
    pool_for: Callable[[Context], Pool],
    share: Share | None = None,
) -> AsyncIterator[Run]:
    """Leaving the scope, also by cancellation, checkpoints the run and waits until everything is reaped."""
    loop, locked, keep = asyncio.get_running_loop(), list[LockedDirectory](), False

    def prepare() -> Context:
        try:
            locked.append(lock_directory(settings(), folder, resume=resume))
        except CheckpointError as error:
            outcome = "Nothing in the directory was changed."
            raise RunFailed(Fault("disk", "cannot be resumed", str(error), outcome=outcome)) from None
        context = Context.create(with_env_count(locked[0].config), locked[0].invocation, locked[0].folders)
        if checkpoint := locked[0].checkpoint or locked[0].source:
            context.recipe = context.recipe.as_stored(checkpoint.meta)
        return context

    def release() -> None:
        for taken in locked:
            if not keep:
                taken.discard()
            taken.lock.close()

    with ThreadPoolExecutor(1, "asyncrl-disk") as disk:
        try:
            context = await loop.run_in_executor(disk, prepare)
            context = context.within(share) if share else context
            directory = RunDirectory(locked[0], context, disk)
            await directory.open()
            run = Run(Training(context, directory, pool_for(context)))
            async with front_ends(run):
                supervising = asyncio.create_task(run.lifetime.run(), name=f"asyncrl {run.dir.name}")
                try:
                    yield run
                finally:
                    run.lifetime.request_stop()
                    try:
                        await _outlast_cancellation(supervising)
                    finally:
                        keep = not run.lifetime.refused
                if not run.failure_seen:
                    await run.wait()  # a failure that nobody has looked at is raised here, and not lost
        finally:
            await _outlast_cancellation(loop.run_in_executor(disk, release))


async def _outlast_cancellation(future: asyncio.Future[Any]) -> None:
    """Wait for `future` however often this task is cancelled, and only then pass the cancellation on."""
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
    future.result()
