"""The options, and what each replica gets of a machine."""

from pathlib import Path

import pytest
import yaml

from sapwood.backends import machine
from sapwood.cli.flags import read_flags
from sapwood.cli.main import parse
from sapwood.cluster import connection
from sapwood.cluster.placement import place
from sapwood.core.cluster_options import ClusterOptions
from sapwood.core.errors import LoadError
from sapwood.core.options import EngineOptions
from sapwood.core.server_options import ServerOptions


def options(line):
    arguments = parse(["serve", "m", *line.split()])
    return read_flags(arguments, EngineOptions), read_flags(arguments, ClusterOptions)


@pytest.mark.parametrize(
    ("line", "bounds", "is_wanted"),
    [
        ("-dp 1", (1, 1, 1), False),
        ("--dp-size 3", (3, 3, 3), True),
        ("--ray-address auto", (1, 1, 1), True),
        ("--max-replicas 4", (1, 1, 4), True),
        ("--min-replicas 2 --max-replicas 4", (2, 2, 4), True),
        ("--dp 3 --min-replicas 1", (1, 3, 3), True),
    ],
)
def test_bounds(line, bounds, is_wanted):
    cluster = options(line)[1]
    assert (cluster.bounds, cluster.is_wanted) == (bounds, is_wanted)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--min-replicas 0", "--min-replicas '0' is not valid"),
        ("--min-replicas 3 --max-replicas 2", "--min-replicas 3 is above --max-replicas 2"),
        ("--dp 3 --max-replicas 2", "--data-parallel-size 3 is above --max-replicas 2"),
        ("--dp 2 --min-replicas 3", "--data-parallel-size 2 is below --min-replicas 3"),
        ("--dp 2 --autoscaling-config {}", "needs --max-replicas"),
        ("--routing round_robin", "needs several replicas"),
        ("--ray-address ray://head:10001", "cannot stream"),
    ],
)
def test_refusals(line, cause):
    with pytest.raises(LoadError, match=cause):
        options(line)


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(connection, "find_spec", lambda name: None)
    with pytest.raises(LoadError, match=r"\[cluster\]"):
        connection.prepare(None)


@pytest.mark.parametrize(
    ("line", "num_gpus", "asks", "threads", "cache_bytes"),
    [
        ("--device cpu --dp 4", 0, (0, 0, False), 4, 8000),
        ("--device cpu --dp 2 --max-replicas 8", 0, (0, 0, False), 2, 4000),
        ("--device cpu --dp 4 --threads 3 --kv-cache-memory-bytes 5", 0, (0, 0, False), 3, 5),
        ("--dp 4 --ray-address auto", 0, (1, 0, True), None, None),
        ("--dp 4 --ray-address auto --threads 8", 0, (8, 0, False), 8, 16000),
        ("--dp 4 --ray-address auto --tp 2", 1, (0, 1, False), None, None),
        ("--device cuda --dp 2 --tp 2", 4, (0, 2, False), None, None),
    ],
)
def test_shares_of_a_machine(monkeypatch, line, num_gpus, asks, threads, cache_bytes):
    monkeypatch.setattr(machine, "default_threads", lambda: 16)
    monkeypatch.setattr(machine, "available_bytes", lambda: 64000)
    engine, cluster = options(line)
    placement = place(engine, cluster, {"GPU": num_gpus})
    assert (placement.num_cpus, placement.num_gpus, placement.is_alone) == asks
    own = placement.fit(engine, 0)
    assert (own.threads, own.kv_cache_memory_bytes) == (threads, cache_bytes)
    assert own.device == ("cuda" if num_gpus else "cpu")


@pytest.mark.parametrize(
    ("line", "bundles", "launcher"),
    [
        ("--ray-address auto --tp 2 --pp 2", [{"GPU": 1}] * 4, "ray"),
        ("--ray-address auto --pp 2 --device cpu --backend torch", [{"CPU": 1}] * 2, "ray"),
        ("--ray-address auto --tp 2 --distributed-executor-backend mp", None, "mp"),
        ("--dp 2 --tp 2 --device cuda", None, "mp"),
    ],
)
def test_on_a_cluster_each_rank_has_a_bundle(line, bundles, launcher):
    engine, cluster = options(line)
    placement = place(engine, cluster, {"GPU": 4})
    assert placement.settings().get("placement_group_bundles") == bundles
    assert placement.fit(engine, 0).distributed_executor_backend == launcher


def test_too_few_gpus_are_refused_and_not_waited_for():
    with pytest.raises(LoadError, match="--data-parallel-size 3 needs 6 GPUs, and there are 4"):
        place(*options("--device cuda --dp 3 --tp 2"), {"GPU": 4})


def test_replicas_on_tpus_are_refused():
    with pytest.raises(LoadError, match="--device tpu has no replicas"):
        place(*options("--device tpu --dp 2"), {})


@pytest.mark.parametrize("backend", ["native", "jax"])
def test_a_clusters_gpus_are_left_to_backends_that_use_them(backend):
    assert place(*options(f"--ray-address auto --backend {backend}"), {"GPU": 4}).device == "cpu"


def test_replicas_do_not_draw_the_same_replies():
    engine, cluster = options("--device cpu --dp 2 --seed 7")
    assert [place(engine, cluster, {}).fit(engine, rank).seed for rank in range(2)] == [7, 8]


@pytest.fixture
def build_app():
    pytest.importorskip("ray")  # Building an application starts nothing.
    from sapwood.cli.ray_serve import build_app

    return build_app


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_the_manifest_builds(build_app):
    from ray.serve.schema import ServeDeploySchema

    manifest = yaml.safe_load((Path(__file__).parents[2] / "deploy/rayservice.yaml").read_text())
    config = ServeDeploySchema.model_validate(yaml.safe_load(manifest["spec"]["serveConfigV2"]))
    [application] = config.applications
    assert application.import_path == f"{build_app.__module__}:{build_app.__name__}"
    deployment = build_app(application.args)._bound_deployment
    assert deployment.ray_actor_options["num_gpus"] == 1
    assert deployment._deployment_config.autoscaling_config.max_replicas == 8
    assert deployment.init_args[0].max_model_len == 8192


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({}, "need a model"),
        ({"model": "m", "port": "80"}, "--port is Serve's to set"),
        ({"model": "m", "ssl_certfile": "x"}, "--ssl-certfile is Serve's to set"),
        ({"model": "m", "no_such": "1"}, "--no-such"),
        ({"model": "m", "max_replicas": 2, "autoscaling_config": {"x": 1}}, "no setting 'x'"),
    ],
)
def test_the_builder_names_what_is_wrong(build_app, args, cause):
    with pytest.raises(LoadError, match=cause):
        build_app(args)


def test_the_command_listens_itself_where_proxies_cannot(build_app, monkeypatch):
    from sapwood.cluster import serve

    head = {"NodeManagerAddress": "10.0.0.1", "Resources": {serve.HEAD_NODE: 1}}
    monkeypatch.setattr(serve.ray, "nodes", lambda: [head])
    monkeypatch.setattr(serve.ray.util, "get_node_ip_address", lambda: "10.0.0.1")
    server, cluster = ServerOptions(), ClusterOptions(ray_address="auto")
    http, route = {"host": "127.0.0.1", "port": 8000}, {"route_prefix": "/"}
    running = {"proxies": {"a": {}}, "http_options": http, "applications": {}}

    def obstacle(server=server, **changes):
        return serve._obstacle_to_proxies(server, cluster, running | changes)

    assert obstacle() is obstacle(applications={serve._app_name(server): route}) is None
    assert "another Serve application" in obstacle(applications={"other": route})
    assert "other HTTP options" in obstacle(proxies={})
    assert "other HTTP options" in obstacle(ServerOptions(port=8001))
    assert "cannot listen on 10.0.0.1" in obstacle(ServerOptions(host="10.0.0.1"))
    monkeypatch.setattr(serve, "tls_settings", lambda _: {"ssl_cert_reqs": 2})
    assert "clients' certificates" in obstacle()
