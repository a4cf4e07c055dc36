"""The scripts that an image runs. No image is built."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import yaml

from sapwood.cli.flags import read_flags
from sapwood.cli.main import parse
from sapwood.core.server_options import ServerOptions
from sapwood.server.middleware.auth import OPEN_PATHS

DEPLOY = Path(__file__).parents[2] / "deploy"
COMMIT = "0" * 40


def test_vllms_arguments_the_health_check_and_sigterm(island, tiny, tmp_path):
    (config := tmp_path / "config.yaml").write_text("port: 8123\napi-key: secret\ndevice: cpu")
    env = {"TMPDIR": str(tmp_path), "HF_HOME": str(tmp_path / "new")}
    line = ["--model", tiny, "--max-model-len", 512, "--config", config]
    server = island.start(
        [sys.executable, DEPLOY / "entrypoint.py", *line], env, stderr=subprocess.PIPE, text=True
    )

    def is_healthy():
        return island.start([sys.executable, DEPLOY / "healthcheck.py"], env).wait() == 0

    with server.stderr as log:
        assert "http://0.0.0.0:8123" in next(x for x in log if "serving" in x or "warning" in x)
        assert is_healthy()
        server.terminate()
        assert server.wait(60) == 0 and not is_healthy()


def test_models_in_a_cache_that_cannot_be_written_are_found(tmp_path, monkeypatch, capsys):
    repo = tmp_path / "mounted/hub/models--o--m"
    for folder in ("blobs", "refs", f"snapshots/{COMMIT}"):
        (repo / folder).mkdir(parents=True)
    (repo / "blobs/1").write_text("weights")
    (repo / "refs/main").write_text(COMMIT)
    (repo / f"snapshots/{COMMIT}/file").symlink_to("../../blobs/1")
    monkeypatch.syspath_prepend(DEPLOY)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(os, "environ", {"HF_HOME": str(tmp_path / "mounted")})
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # Root ignores modes.

    runpy.run_path(DEPLOY / "entrypoint.py")["make_cache_writable"]()
    own = Path(os.environ["HF_HUB_CACHE"])
    found = Path(huggingface_hub.try_to_load_from_cache("o/m", "file", own))
    assert found.is_relative_to(own) and found.resolve() == repo / "blobs/1"
    (own / "models--o--m/refs/main").write_text("newer")
    assert (repo / "refs/main").read_text() == COMMIT and "--user" in capsys.readouterr().err


def test_the_kubernetes_example_suits_the_server():
    _, deployment, _ = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    server = read_flags(parse(["serve", *container["args"]]), ServerOptions)
    assert server.port == container["ports"][0]["containerPort"]
    assert server.shutdown_timeout < pod["terminationGracePeriodSeconds"]
    assert {container[x]["httpGet"]["path"] for x in container if "Probe" in x} <= set(OPEN_PATHS)
