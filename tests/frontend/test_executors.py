"""The thread pools of admission."""

import asyncio
import threading

from baton.frontend.executors import Executors


def test_closing_refuses_waiting_and_later_work_so_that_clients_try_again():
    async def main():
        executors, go = Executors(), threading.Event()
        tasks = [asyncio.create_task(executors.run("", "large", go.wait)) for _ in range(3)]
        await asyncio.sleep(0)
        executors.close()
        go.set()
        return await asyncio.gather(*tasks, executors.run("", "large", int), return_exceptions=True)

    assert [error.status for error in asyncio.run(main())[2:]] == [503, 503]
