"""The one event loop that all calls run on, in a thread of its own.

gRPC's asyncio channels belong to one loop, and its poller copes badly with several. With a loop of our own,
a client works from any thread and any loop, and a blocking one works inside a notebook's running loop.
"""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

Result = TypeVar("Result")

# gRPC's handlers for a fork start its threads again in the child, where they may abort a process that never
# makes a call, such as a DataLoader's worker. gRPC reads this when the first channel is made.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

_lock = threading.Lock()
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By process, since a fork leaves the thread behind.


def submit(work: Coroutine[Any, Any, Result]) -> concurrent.futures.Future[Result]:
    with _lock:
        if not _loops:
            _loops[os.getpid()] = loop = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="lockstep-client", daemon=True).start()
    if os.getpid() not in _loops:
        work.close()
        raise RuntimeError("gRPC cannot be used after a fork: start processes with the method 'spawn'")
    return asyncio.run_coroutine_threadsafe(work, _loops[os.getpid()])


def finish(steps: Awaitable[Result]) -> Result:
    """Runs a coroutine that blocks wherever it would wait, and so needs no loop."""
    try:
        next(steps.__await__())
    except StopIteration as end:
        result: Result = end.value
        return result
    raise AssertionError("a blocking call was suspended")


async def until_one_is_done(futures: Iterable[concurrent.futures.Future[Any]], timeout: float | None) -> None:
    """On the caller's loop. Unlike wrap_future, it neither cancels a future nor takes over its exception."""
    loop, is_done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The caller has given up, and closed its loop.
            loop.call_soon_threadsafe(is_done.set)

    for future in futures:
        future.add_done_callback(wake)
    timer = None if timeout is None else loop.call_later(timeout, is_done.set)
    try:
        await is_done.wait()
    finally:
        if timer:
            timer.cancel()


async def together(works: Iterable[Awaitable[object]]) -> None:
    """Like gather, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def in_order(count: int, work: Callable[[int], Awaitable[Result]], at_once: int) -> list[Result]:
    """Gives work(0), work(1) and so on, with no more tasks than run at once."""
    results: dict[int, Result] = {}
    indices = iter(range(count))

    async def take_turns() -> None:
        for index in indices:
            results[index] = await work(index)

    await together(take_turns() for _ in range(min(count, at_once)))
    return [results[index] for index in range(count)]
