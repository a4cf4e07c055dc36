"""Ranks on two of Ray's nodes. As a program, this is the driver that the test starts."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest

from sapwood import LLM, EngineError, SamplingParams
from sapwood.backends.rank_hosts import RANK_MODULE
from tests.cluster.remote import RAY_ADDRESS, Remote, start_nodes

pytestmark = [
    pytest.mark.skipif(not find_spec("ray"), reason="needs the cluster extra"),
    pytest.mark.skipif(not os.environ.get("SAPWOOD_TEST_NODES"), reason="starts Ray's nodes"),
]

OPTIONS = {"device": "cpu", "backend": "torch", "kv_cache_memory_bytes": "8M", "threads": 1}
PARAMS = SamplingParams(temperature=0, max_tokens=8, logprobs=0)


def reply(llm):
    output = llm.generate("the quick brown fox", PARAMS, use_tqdm=False)[0].outputs[0]
    return [list(output.token_ids), output.cumulative_logprob]


def test_a_pipeline_across_nodes_until_one_is_lost(island, tiny):
    root = Path(__file__).parents[2]
    command = [sys.executable, "-m", __name__, tiny]
    driver = island.start(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=root)
    with LLM(str(tiny), **OPTIONS) as llm:
        expected = reply(llm)
    output, log = driver.communicate(timeout=300)
    assert driver.returncode == 0, log.decode()
    report = json.loads(output.splitlines()[-1])
    assert report["reply"] == expected
    assert report["nodes"] == 2
    assert "pipeline rank 1 on 127.0.0.1 was lost with its actor or its machine" in report["error"]
    assert report["error_s"] < 10


def test_a_ranks_death_ends_a_stream_and_serve_replaces_its_replica(island, tiny):
    def ranks():
        return sorted(pid for pid, line in island.processes().items() if RANK_MODULE in line)

    start_nodes(island, 1)
    flags = f"--ray-address {RAY_ADDRESS} --device cpu --backend torch -pp 2"
    server = Remote(island, tiny, *flags.split(), "--kv-cache-memory-bytes", "8M").wait_for(1)
    path, body = "/v1/completions", {"prompt": "hi", "temperature": 0}
    expected, first = server.call(path, body)[1]["choices"], ranks()
    endless = body | {"stream": True, "max_tokens": 1000, "ignore_eos": True}
    with closing(server.begin(path, endless)) as connection:
        assert (response := connection.getresponse()).readline().startswith(b"data: {")
        os.kill(first[0], signal.SIGKILL)
        began = time.monotonic()
        assert re.search(rb"pipeline rank \d( on \S+)? was killed by signal 9", response.read())
        assert time.monotonic() - began < 10
    assert server.call(path, body)[1]["choices"] == expected  # It waits for the new replica.
    assert len(first) == len(ranks()) == 2 and not {*first} & {*ranks()}


def main(model):
    import ray
    from ray.cluster_utils import Cluster

    from tests.support.http import wait_until

    sizes = {"num_cpus": 1, "object_store_memory": 80 << 20}
    cluster = Cluster(True, head_node_args=sizes | {"include_dashboard": False})
    cluster.add_node(**sizes)
    ray.init(cluster.address, log_to_driver=False)
    ranks = {"pipeline_parallel_size": 2, "distributed_executor_backend": "ray"}
    with LLM(model, engine_isolation="process", **ranks, **OPTIONS) as llm:
        [group] = ray.util.placement_group_table().values()
        report = {"reply": reply(llm), "nodes": len(set(group["bundles_to_node_id"].values()))}
        actors = ray._private.state.actors().values()
        [far] = (x for x in actors if x["Address"]["NodeID"] == group["bundles_to_node_id"][1])
        os.kill(far["Pid"], signal.SIGKILL)
        began = time.monotonic()
        with pytest.raises(EngineError) as caught:
            llm.generate("a", SamplingParams(max_tokens=1000, ignore_eos=True), use_tqdm=False)
        report |= {"error": str(caught.value), "error_s": time.monotonic() - began}
    wait_until(lambda: ray.util.placement_group_table().popitem()[1]["state"] == "REMOVED")
    print(json.dumps(report), flush=True)
    os._exit(0)  # The island ends Ray's processes, far sooner than Ray would.


if __name__ == "__main__":
    main(sys.argv[1])
