"""The application builder for `serve run`, `serve deploy` and KubeRay."""

import io
from collections.abc import Mapping
from contextlib import redirect_stderr
from typing import Any

import ray

from sapwood.cli.config_file import Section
from sapwood.cli.flags import read_flags, switches
from sapwood.cli.main import parse
from sapwood.cli.ollama_model import use_ollama_model
from sapwood.cluster.app import build
from sapwood.cluster.placement import place
from sapwood.core.cluster_options import ClusterOptions
from sapwood.core.errors import LoadError
from sapwood.core.foreign_flags import as_flag
from sapwood.core.options import EngineOptions
from sapwood.core.server_options import ServerOptions

SERVES_OWN = ("host", "port", "ssl_", "ray_address")  # The beginnings of options' names.


def build_app(args: Mapping[str, Any]) -> Any:
    """`args` are the flags of `sapwood serve`, as in a config file, with `model` among them."""
    words = Section(args, args).words(switches(EngineOptions, ServerOptions, ClusterOptions))
    try:
        with redirect_stderr(complaint := io.StringIO()):
            arguments = parse(["serve", *words])
    except SystemExit:  # Serve would report only that its worker had died.
        raise LoadError(complaint.getvalue().strip().removeprefix("sapwood: error: ")) from None
    if not arguments.model:
        raise LoadError("the application's args need a model")
    if given := [name for name in vars(arguments) if name.startswith(SERVES_OWN)]:
        raise LoadError(f"{as_flag(given[0])} is Serve's to set, in http_options or on its command")
    use_ollama_model(arguments)
    engine, server = read_flags(arguments, EngineOptions), read_flags(arguments, ServerOptions)
    arguments.ray_address = "auto"
    cluster = read_flags(arguments, ClusterOptions)
    # `serve run` builds the application before it connects to Ray.
    placement = place(engine, cluster, ray.cluster_resources() if ray.is_initialized() else None)
    return build(engine, server, cluster, placement, {})
