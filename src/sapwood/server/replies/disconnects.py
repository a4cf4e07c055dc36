"""Stops work whose client has left."""

import asyncio
from collections.abc import Coroutine

from starlette.types import Receive


async def disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def until_disconnect(receive: Receive, *works: Coroutine[None, None, object]) -> None:
    """Runs `works` until the client leaves or the first of them ends, then cancels the rest."""
    tasks = [asyncio.create_task(work) for work in (*works, disconnect(receive))]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
