"""`sapwood serve`."""

import gc
import logging
import signal
import sys

from sapwood.core.cluster_options import ClusterOptions
from sapwood.core.options import EngineOptions
from sapwood.core.server_options import ServerOptions
from sapwood.server import listening
from sapwood.server.service import open_service


def serve(engine: EngineOptions, server: ServerOptions, cluster: ClusterOptions) -> None:
    logging.getLogger("sapwood").setLevel(logging.INFO)
    # The server passes SIGTERM on once it has drained, and the engine must still close.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    if cluster.is_wanted:
        from sapwood.cluster.serve import serve as serve_replicas

        serve_replicas(engine, server, cluster)
        return
    with listening.bind(server) as bound, open_service(engine, server) as service:
        gc.freeze()  # What exists now lives for good; scanning it again would stall a step.
        listening.serve(service, bound)
