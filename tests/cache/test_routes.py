import threading

from tests.support.http import begin, call, wait_until
from tests.support.server import Running

RULES = "the quick brown fox jumps over the lazy dog " * 6


def chat(time, **fields):
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": f" é {time} now"}]
    return {"messages": messages, "max_tokens": 1, **fields}


def test_a_miss_is_explained(tiny, tmp_path):
    with Running(tiny, cache_storage=tmp_path) as server:

        def explain(body):
            status, reply = call(server.port, "/cache/explain", body)
            assert status == 200, reply
            return reply

        count = call(server.port, "/v1/chat/completions", chat("10:41"))[1]["usage"][
            "prompt_tokens"
        ]
        wait_until(lambda: explain(chat("10:41"))["cached_tokens"]["storage"] == count // 16 * 16)
        held = {"device": count, "host": 0, "storage": count // 16 * 16}
        assert explain(chat("10:41")) == {
            "prompt_tokens": count,
            "cached_tokens": held,
            "divergence": None,
        }

        found = explain(chat("10:52"))["divergence"]
        assert (found["message_index"], found["message_offset"]) == (1, len(" é 10:"))
        assert found["text_before"].endswith("user\n é 10:") and found["text_after"].startswith(
            "52 now"
        )
        usage = call(server.port, "/v1/chat/completions", chat("10:52"))[1]["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == found["token_index"]

        salted = explain(chat("10:41", cache_salt="other"))
        assert set(salted["cached_tokens"].values()) == {0}
        assert (salted["divergence"]["message_index"], salted["divergence"]["message_offset"]) == (
            0,
            None,
        )
        for prompt in ("<|im_start|>Z", [1, 60]):
            assert explain({"prompt": prompt})["divergence"]["text_after"] == "Z"
        for body in ({}, {"prompt": ["a", "b"]}, {"messages": 1}):
            assert call(server.port, "/cache/explain", body)[0] == 400


def test_emptying_the_cache(tiny):
    with Running(tiny) as server:
        port, executor = server.port, server.engine.core.executor
        for path, body in (
            ("/reset_prefix_cache", {}),
            ("/flush_cache", {}),
            ("/flush_cache", None),
        ):
            usage = call(port, "/v1/chat/completions", chat(""))[1]["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == 0
            assert call(port, path, body)[0] == 200

        launch, is_running = executor.launch, threading.Event()
        executor.launch = lambda batch: (
            is_running.set() or threading.Event().wait(0.02) or launch(batch)
        )
        connection = begin(
            port, "/v1/completions", {"prompt": "a", "max_tokens": 900, "ignore_eos": True}
        )
        assert is_running.wait(60)
        assert call(port, "/reset_prefix_cache", {}) == (200, {"success": False})
        assert call(port, "/flush_cache")[0] == 400
        connection.close()
