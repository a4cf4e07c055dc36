"""The process of one tensor-parallel rank: `python -m sapwood.backends.gpu.rank RANK SOCKETS`.

Every rank runs every step and samples the same tokens. Rank 0 sends them back. Each sends its own
part of a page on a second socket, so that results never queue behind pages.
"""

import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue

from torch import cuda, distributed

from sapwood.backends.gpu.executor import GpuExecutor
from sapwood.backends.gpu.ranks import RankReport
from sapwood.core.errors import LoadError


def main(rank: int, engine: Connection, page_reader: Connection) -> None:
    try:
        executor = _start(rank, engine)
    except LoadError as error:
        engine.send(error)
        engine.recv()  # Exiting now could be noticed before the reason is.
        return

    # Results are awaited in another thread, so that the next step can be launched meanwhile.
    replies: SimpleQueue[Callable[[], object]] = SimpleQueue()
    _in_background(partial(_send_replies, replies, engine))
    pages: SimpleQueue[Callable[[], object]] = SimpleQueue()
    _in_background(partial(_send_replies, pages, page_reader))
    while True:
        match engine.recv():
            case "copy_page", source, target:
                executor.copy_page(source, target)
            case "read_pages", page_ids:
                pages.put(partial(_as_bytes, executor.read_pages(page_ids)))
            case "write_pages", page_ids, parts:
                executor.write_pages(page_ids, parts)
            case "launch", batch:
                wait = executor.launch(batch)
                if rank == 0:
                    replies.put(wait)
            case ("hidden_states",):
                replies.put(executor.hidden_states())
            case "set_adapter", slot, weights:
                executor.set_adapter(slot, executor.prepare_adapter(weights))
            case "logits", batch:
                logits = executor.logits(batch)
                if rank == 0:
                    replies.put(logits.copy)


def _start(rank: int, engine: Connection) -> GpuExecutor:
    reopen, options, window_groups, meeting_file, log_level = engine.recv()
    logging.basicConfig(format=f"%(asctime)s %(levelname)s rank {rank}: %(message)s", datefmt="%X")
    logging.getLogger("sapwood").setLevel(log_level)
    logging.getLogger("sapwood").info("process %d", os.getpid())
    if options.device == "cuda":
        cuda.set_device(rank)
    distributed.init_process_group(
        "nccl" if options.device == "cuda" else "gloo",
        init_method=f"file://{meeting_file}",
        rank=rank,
        world_size=options.tensor_parallel_size,
    )
    executor = GpuExecutor(reopen(), options, window_groups, rank)
    engine.send(
        RankReport(
            capacity=executor.measure_capacity(),
            step_tokens=executor.step_tokens,
            weight_bytes=executor.weights.num_bytes,
            page_bytes=executor.page_bytes,
            state_layout=executor.state_layout,
            ungrouped_page=executor.ungrouped_page,
            numerics=executor.numerics,
            num_adapter_slots=executor.num_adapter_slots,
        )
    )
    executor.allocate(*engine.recv())
    engine.send("ready")
    return executor


def _as_bytes(wait: Callable[[], list[memoryview]]) -> list[bytes]:
    return [page.tobytes() for page in wait()]


def _send_replies(replies: SimpleQueue[Callable[[], object]], engine: Connection) -> None:
    while True:
        engine.send(replies.get()())


def _in_background(work: Callable[[], object]) -> None:
    threading.Thread(target=_then_exit, args=(work,), daemon=True).start()


def _then_exit(work: Callable[[], object]) -> None:
    """Ends the process outright: an orderly exit could wait for ever on a collective."""
    try:
        work()
    except (EOFError, ConnectionError):
        pass  # The engine has gone.
    except BaseException:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    _in_background(partial(os.read, sys.stdin.fileno(), 1))
    _then_exit(partial(main, int(sys.argv[1]), *(Connection(int(x)) for x in sys.argv[2:])))
