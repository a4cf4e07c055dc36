"""`sapwood serve`."""

import gc
import logging
import os
import signal
import sys
from dataclasses import asdict

from sapwood.cluster import connection
from sapwood.core.cluster_options import ClusterOptions
from sapwood.core.errors import LoadError
from sapwood.core.foreign_flags import as_flag
from sapwood.core.options import EngineOptions
from sapwood.core.pool_options import PoolOptions
from sapwood.core.server_options import ServerOptions
from sapwood.server.pool import open_pool
from sapwood.server.service import open_service
from sapwood.server.transport import listening

logger = logging.getLogger(__name__)

# The beginnings of the variables that set up llama-server and Ollama's server.
FOREIGN_VARIABLES = (
    *("LLAMA_ARG_", "LLAMA_API_KEY", "OLLAMA_HOST", "OLLAMA_ORIGINS", "OLLAMA_KEEP_ALIVE"),
    *("OLLAMA_CONTEXT_LENGTH", "OLLAMA_KV_CACHE_TYPE", "OLLAMA_NUM_PARALLEL", "OLLAMA_MAX_"),
)


def serve(
    engine: EngineOptions,
    server: ServerOptions,
    cluster: ClusterOptions,
    pool: PoolOptions | None = None,
) -> None:
    """If `engine` names no model, this serves a pool of all that there are."""
    logging.getLogger("sapwood").setLevel(logging.INFO)
    # The server passes SIGTERM on once it has drained, and the engine must still close.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    pool = pool or PoolOptions()
    for name, usual in asdict(PoolOptions()).items() if engine.model else ():
        if getattr(pool, name) != usual:
            given = "the config's `models`" if name == "models" else as_flag(name)
            logger.warning("%s has no effect: it is for a server with no MODEL", given)
    if variables := sorted(name for name in os.environ if name.startswith(FOREIGN_VARIABLES)):
        logger.warning("these variables have no effect, so use flags: %s", ", ".join(variables))
    if cluster.is_wanted:
        if not engine.model:
            raise LoadError("replicas need a MODEL: a pool of models runs in one process")
        connection.prepare(cluster.ray_address)
        from sapwood.cluster.serve import run

        run(engine, server, cluster)
        return
    opening = open_service(engine, server) if engine.model else open_pool(engine, server, pool)
    with listening.bind(server) as bound, opening as served:
        gc.freeze()  # What exists now lives for good; scanning it again would stall a step.
        listening.serve(served, bound)
