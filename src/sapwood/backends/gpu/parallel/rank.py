"""The process of one rank, which `start_rank` starts.

Ranks are numbered stage by stage. All run every forward pass, and those of the last stage sample
the same tokens, which the first of them sends back. Each sends its own part of a page on another
socket, so that results never queue behind pages.
"""

import logging
import os
import pickle
import socket
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from torch import cuda, distributed
from torch._C._distributed_c10d import FileStore, TCPStore

from sapwood.backends.gpu.executor import GpuExecutor
from sapwood.backends.gpu.offload import open_host
from sapwood.backends.gpu.parallel import rank_messages as messages
from sapwood.backends.gpu.parallel.link import StageLink
from sapwood.backends.gpu.parallel.ranks import RankReport, RankStart
from sapwood.backends.rank_hosts import NUM_SOCKETS
from sapwood.backends.stages import Stage, pipeline_stages
from sapwood.core.channel import Channel
from sapwood.core.errors import LoadError
from sapwood.core.processes import attach, in_background


def main() -> None:
    with attach()[0] as parent:
        descriptors = socket.recv_fds(parent, 1, NUM_SOCKETS)[1]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    engine = Connection(descriptors[0])
    commands = Channel[messages.Command](socket.socket(fileno=descriptors[1]), messages.Command)
    page_reader = Channel[None](socket.socket(fileno=descriptors[2]), None)
    start: RankStart = engine.recv()
    try:
        executor, link = _start(start, engine)
    except LoadError as error:
        engine.send(error)
        engine.recv()  # Exiting now could be noticed before the reason is.
        return

    # Results are awaited in another thread, so that the next step can be launched meanwhile.
    replies, pages = _reply_queue(commands), _reply_queue(page_reader)
    # A late stage is steps behind the engine, which must not have to wait for it to read.
    receive = _read_ahead(commands) if link else commands.receive
    while True:
        match receive():
            case messages.Forward(batch):
                received = link.receive(batch.num_tokens) if link else None
                executor.run_forward(batch, received=received)
                if link:
                    link.send(executor.last_hidden_states)
            case messages.Sample(samples):
                wait = executor.run_sample(samples)
                if start.rank % start.options.tensor_parallel_size == 0:
                    replies.put(wait)
            case messages.ReadLogits():
                replies.put(executor.read_logits().view)
            case messages.ReadHiddenStates():
                replies.put(executor.hidden_states())
            case messages.CopyPage(source, target):
                executor.copy_page(source, target)
            case messages.ReadPages(page_ids):
                pages.put(executor.read_pages(page_ids))
            case messages.WritePages(page_ids, parts):
                executor.write_pages(page_ids, [memoryview(x) for x in parts])
            case messages.SetAdapter(slot, weights):
                executor.set_adapter(slot, executor.prepare_adapter(pickle.loads(weights)))


def _start(start: RankStart, engine: Connection) -> tuple[GpuExecutor, StageLink | None]:
    rank, options, size = start.rank, start.options, start.options.tensor_parallel_size
    logging.basicConfig(format=f"%(asctime)s %(levelname)s rank {rank}: %(message)s", datefmt="%X")
    logging.getLogger("sapwood").setLevel(start.log_level)
    logging.getLogger("sapwood").info("process %d", os.getpid())
    card = 0 if options.rank_hosts else rank  # Ray shows a rank only its own.
    if options.device == "cuda":
        cuda.set_device(card)
    process_group = _meet(start)
    model = pipeline_stages(start.reopen(), options.pipeline_parallel_size)[rank // size]
    executor = GpuExecutor(
        model,
        options,
        start.window_groups,
        rank % size,
        process_group=process_group,
        card=card,
        host=open_host(model, options),
    )
    engine.send(
        RankReport(
            capacity=executor.measure_capacity(),
            step_tokens=executor.step_tokens,
            weight_bytes=executor.weights.num_bytes,
            page_bytes=executor.page_bytes,
            limits=executor.wanted_limits,
            ungrouped_page=executor.ungrouped_page,
            numerics=executor.numerics,
        )
    )
    executor.allocate(*engine.recv())
    link, weights = None, executor.weights
    if isinstance(model, Stage):
        link = StageLink(model, rank, size, weights.dtype, weights.device)
    engine.send(executor.limits)
    return executor, link


def _meet(start: RankStart) -> Any:
    """Joins the other ranks, and returns the process group of this one's stage."""
    options, (place, port) = start.options, start.rendezvous
    if start.rendezvous.is_local:  # Nothing else should be able to reach the ranks.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    count, size = options.num_ranks, options.tensor_parallel_size
    distributed.init_process_group(
        "nccl" if options.device == "cuda" else "gloo",
        store=TCPStore(place, port) if port else FileStore(place, count),
        rank=start.rank,
        world_size=count,
    )
    if size in (1, count):
        return None
    groups = [distributed.new_group([*range(x, x + size)]) for x in range(0, count, size)]
    return groups[start.rank // size]


def _read_ahead(channel: Channel[messages.Command]) -> Callable[[], messages.Command]:
    unread: SimpleQueue[messages.Command] = SimpleQueue()

    def read_all() -> None:
        while True:
            unread.put(channel.receive())

    in_background(partial(_then_exit, read_all))
    return unread.get


def _reply_queue(channel: Channel[Any]) -> SimpleQueue[Callable[[], object]]:
    """A thread calls each function that is put in this queue, and sends what it returns."""
    waits: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def send_all() -> None:
        while True:
            channel.send(waits.get()())

    in_background(partial(_then_exit, send_all))
    return waits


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
    _then_exit(main)
