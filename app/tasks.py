"""Background tasks that have an owner."""

import asyncio
from collections.abc import Collection, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class TaskSet:
    """The tasks that one object has started. Its owner ends with `wait` or `cancel_and_wait`.

    Unlike `asyncio.TaskGroup`, it outlives one `async with` block, and one task's error does not
    cancel the others.
    """

    def __init__(self) -> None:
        self._tasks: dict[asyncio.Task[Any], None] = {}

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.get_running_loop().create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    async def wait(self) -> None:
        """Returns when all tasks have ended, including those that start meanwhile."""
        while self._tasks:
            await asyncio.wait(list(self._tasks))

    async def cancel_and_wait(self) -> None:
        while tasks := list(self._tasks):
            await asyncio.sleep(0)  # a task that is cancelled before it starts runs no `finally`
            await cancel_and_wait(tasks)


async def cancel_and_wait(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Returns when all `tasks` have ended. Their errors are dropped."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
