"""/metrics, read by Prometheus's own parser, and the status line."""

import logging

from prometheus_client.parser import text_string_to_metric_families

from sapwood.server.monitoring import log as status
from tests.support.adapters import save_adapter
from tests.support.fake import draft_always
from tests.support.http import call, wait_until
from tests.support.runs import random_ids
from tests.support.server import Running

ASK = {"prompt": random_ids(65), "max_tokens": 20, "ignore_eos": True, "temperature": 0}
TIMES = "time_to_first_token e2e_request_latency request_time_per_output_token"
TIMES += " request_queue_time request_prefill_time request_decode_time request_inference_time"


def read(server):
    families = text_string_to_metric_families(call(server.port, "/metrics")[1])
    samples = [sample for family in families for sample in family.samples]
    assert {(x.labels["model_name"], x.labels["engine"]) for x in samples} == {("m", "0")}

    def value(name, **labels):
        [found] = (
            x.value for x in samples if x.name == name and labels.items() <= x.labels.items()
        )
        return found

    return value


def test_counts_agree_with_usage(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(status, "PERIOD_S", 0.05)
    caplog.set_level(logging.INFO, "sapwood")
    save_adapter(tiny, tmp_path / "a")
    options = {"cache_storage": str(tmp_path / "kv"), "lora_modules": [f"a={tmp_path / 'a'}"]}
    with Running(tiny, max_total_tokens=1024, max_loras_per_batch=3, **options) as server:
        draft_always(server.engine.core.draft_policy)
        for more in ({}, {}, {"model": "a"}):
            call(server.port, "/v1/completions", ASK | more)
        value = read(server)
        wait_until(lambda: "drafted tokens accepted" in caplog.text)
    assert value("vllm:prompt_tokens_total") == value("vllm:prefix_cache_queries_total") == 195
    assert (
        value("vllm:generation_tokens_total") == value("vllm:request_generation_tokens_sum") == 60
    )
    assert value("vllm:prefix_cache_hits_total") == 64
    assert value("sapwood:prefix_cache_tier_hits_total", tier="device") == 64
    assert value("vllm:request_success_total", finished_reason="length") == 3
    assert {value(f"vllm:{name}_seconds_count") for name in TIMES.split()} == {3}
    assert value("vllm:inter_token_latency_seconds_count") > 20
    assert value("vllm:num_requests_running") == value("vllm:kv_cache_usage_perc") == 0
    assert value("vllm:cache_config_info", block_size="16", num_gpu_blocks="64") == 1
    assert value("vllm:lora_requests_info", max_lora="3", running_lora_adapters="") > 0
    assert value("sapwood:adapter_loads_total") == 1
    accepted = value("vllm:spec_decode_num_accepted_tokens_total")
    assert 10 < accepted <= value("vllm:spec_decode_num_draft_tokens_total")

    with Running(tiny, **options) as server:
        call(server.port, "/v1/completions", ASK)
        value = read(server)
    assert value("sapwood:prefix_cache_tier_hits_total", tier="storage") == 64
    assert value("sapwood:prefix_cache_tier_hits_total", tier="device") == 0
