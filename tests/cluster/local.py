"""Real ingresses and real replicas in this process, with a stand-in for Serve between them."""

import asyncio
import pickle
import threading
from contextlib import ExitStack, aclosing, closing
from functools import partial
from http.client import HTTPConnection

import anyio.from_thread

from sapwood.cluster import replica
from sapwood.cluster.balancer import Balancer
from sapwood.cluster.calls import ReplicaLostError
from sapwood.cluster.ingress import Ingress
from sapwood.core.cluster_options import ClusterOptions
from sapwood.core.errors import BackendError
from sapwood.core.options import EngineOptions
from sapwood.core.server_options import ServerOptions
from sapwood.server.transport import listening
from sapwood.server.transport.http_protocol import RelayHttpProtocol
from tests.cluster.remote import begin, finish
from tests.support.http import wait_until


class Replica(replica.Replica):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        core, self.is_reachable = self.service.engine.core, True
        self.scheduler, executor = core.scheduler, core.executor
        self._steps, self._launch, executor.launch = None, executor.launch, self._step
        self._is_dead = False

    def hold(self, after=0):
        """Its engine takes that many more steps, and waits."""
        self._steps = threading.Semaphore(after)

    def release(self):
        if steps := self._steps:
            self._steps = None
            steps.release()

    def kill(self):
        self._is_dead = True
        self.release()

    @property
    def num_requests(self):
        return self.service.queue_limit.num_inside

    def _step(self, batch):
        if steps := self._steps:
            steps.acquire()
        if self._is_dead:
            raise BackendError("the device has gone")
        return self._launch(batch)


class Proxy:
    """An ingress on a port, and the `Replicas` that it sees. Its methods run on the loop."""

    def __init__(self, cluster):
        self._cluster, self.balancer = cluster, Balancer()
        self.ingress = Ingress(self, self._call_peers, lambda: cluster.is_stopping)
        self._bound = listening.bind(cluster.server)
        self._bound.listen()
        self.port = self._bound.getsockname()[1]
        self._http = listening.create_server(self.ingress, cluster.server, RelayHttpProtocol)
        self._serving = asyncio.create_task(self._http.serve([self._bound]))

    async def answer(self, call, route):
        while (name := self.balancer.choose(route)) is None:
            await asyncio.sleep(0.01)
        if not (chosen := self._cluster.replicas[name]).is_reachable:
            raise ReplicaLostError
        arguments = pickle.loads(pickle.dumps((call, route.key.adapter, route)))
        async with aclosing(chosen.answer(*arguments)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def broadcast(self, timeout_s, method, *arguments):
        reachable = (x for x in self._cluster.replicas.values() if x.is_reachable)
        results = await asyncio.gather(*(getattr(x, method)(*arguments) for x in reachable))
        return list(filter(None, results))

    async def _call_peers(self, method, *arguments):
        others = (x.ingress.peers for x in self._cluster.proxies if x is not self)
        return [getattr(peers, method)(*arguments) for peers in others]

    async def stop(self):
        self._http.should_exit = True
        await self._serving
        self.ingress.close()


class Cluster:
    """A replica is known here by a letter, which is repeated to the length of Serve's names."""

    def __init__(self, model, size=2, engine=(), **server):
        self._engine = {"model": str(model), "kv_cache_memory_bytes": "4M", **dict(engine)}
        self._engine |= {"device": "cpu", "threads": 1, "speculative_config": "off"}
        self.server = ServerOptions(port=0, served_model_name=["m"], **server)
        self._stack, self._size, self._adapter_changes = ExitStack(), size, set()
        self.on_loop = self._stack.enter_context(anyio.from_thread.start_blocking_portal()).call
        self.replicas, self.proxies, self.is_stopping = {}, [], False
        self.key = (self.server.api_key or ["none"])[0]
        for letter in "abcd"[:size]:
            self.add(letter)
        self.port = self.add_proxy().port

    def __getitem__(self, letter):
        return self.replicas[letter * 8]

    def add(self, letter, **changes):
        options = EngineOptions(**self._engine | changes), self.server, ClusterOptions(self._size)
        made = Replica(letter * 8, *options, self._adapter_changes)
        self._stack.enter_context(closing(made)).rank = len(self.replicas)
        self.keep(self.replicas | {letter * 8: made})

    def keep(self, replicas):
        self.replicas = replicas
        for proxy in self.proxies:
            self.on_loop(proxy.balancer.set_members, {k: x.settings for k, x in replicas.items()})

    def add_proxy(self):
        self.proxies.append(proxy := self.on_loop(partial(Proxy, self)))
        self.keep(self.replicas)
        wait_until(proxy.ingress.is_ready.is_set)
        return proxy

    def begin(self, path, body=None, method=None, proxy=0, **headers):
        connection = HTTPConnection("127.0.0.1", self.proxies[proxy].port, timeout=120)
        return begin(connection, path, body, method, {"x-api-key": self.key} | headers)

    def call(self, *request, **headers):
        return finish(self.begin(*request, **headers))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for each in self.replicas.values():
            each.release()
        for proxy in self.proxies:
            self.on_loop(proxy.stop)
        self._stack.close()
