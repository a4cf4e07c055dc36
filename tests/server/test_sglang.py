"""SGLang's own routes, against what OpenAI's give for the same request."""

import json
import math

import pytest

from tests.support.http import call

PROMPT = "The capital of France is"
GREEDY = {"temperature": 0, "max_new_tokens": 6}


def generate(server, **body):
    return call(server.port, "/generate", {"sampling_params": GREEDY} | body)[1]


def test_generate_with_logprobs(server):
    [expected] = server.client.completions.create(
        model="m", prompt=PROMPT, temperature=0, max_tokens=6, echo=True, logprobs=2
    ).choices
    wanted = {"return_logprob": True, "top_logprobs_num": 2, "return_text_in_logprobs": True}
    reply = generate(server, text=PROMPT, rid="r", logprob_start_len=0, **wanted)
    meta = reply["meta_info"]
    assert PROMPT + reply["text"] == expected.text
    assert (meta["id"], meta["prompt_tokens"], meta["completion_tokens"]) == ("r", 5, 6)
    assert meta["finish_reason"] == {"type": "length", "length": 6}
    logprobs, ids, texts = zip(
        *meta["input_token_logprobs"], *meta["output_token_logprobs"], strict=True
    )
    assert [*logprobs] == expected.logprobs.token_logprobs
    assert ([*texts], [*ids[5:]]) == (expected.logprobs.tokens, reply["output_ids"])
    assert [len(top) for top in meta["output_top_logprobs"]] == [2] * 6
    again = generate(server, input_ids=ids[:5])
    assert (again["text"], again["meta_info"]["cached_tokens"]) == (reply["text"], 4)


def test_batches_constraints_and_cumulative_streams(server):
    settings = [GREEDY | {"stop": "."}, {"regex": "(yes|no)", "sampling_seed": 1, "n": 2}]
    stopped, *chosen = generate(server, text=[PROMPT, "Is it?"], sampling_params=settings)
    assert (stopped["text"], stopped["meta_info"]["finish_reason"]["matched"]) == (" Paris", ".")
    assert [x["text"] in ("yes", "no") for x in chosen] == [True, True]
    *events, done, _ = generate(server, text="Once upon a", stream=True).split("\n\n")
    texts = [json.loads(event.removeprefix("data: "))["text"] for event in events]
    assert (done, texts[-1]) == ("data: [DONE]", generate(server, text="Once upon a")["text"])
    assert len(texts) > 1
    assert all(texts[-1].startswith(text) for text in texts)


def test_label_scores(server):
    labels = [
        call(server.port, "/tokenize", {"prompt": x})[1]["tokens"][0] for x in (" Paris", " Rome")
    ]
    body = {
        "query": "The capital of",
        "items": [" France is", " Italy is"],
        "label_token_ids": labels,
    }
    france, italy = call(server.port, "/v1/score", body)[1]["scores"]
    [[logprob, *_], *_] = generate(server, text=PROMPT, return_logprob=True)["meta_info"][
        "output_token_logprobs"
    ]
    assert france[0] == pytest.approx(math.exp(logprob))
    assert italy[1] > italy[0]
    rows = call(server.port, "/v1/score", body | {"apply_softmax": True})[1]["scores"]
    assert rows[0] == pytest.approx([x / sum(france) for x in france])


def test_bad_bodies(server):
    for body, param in [
        ({}, "text"),
        ({"input_ids": []}, "input_ids"),
        ({"text": "a", "sampling_params": {"top_p": "x"}}, "top_p"),
        ({"text": "a", "sampling_params": 5}, "sampling_params"),
        ({"text": ["a", "b"], "sampling_params": [{}]}, "sampling_params"),
        ({"text": "a", "token_ids_logprob": [1]}, "token_ids_logprob"),
        ({"text": "a", "image_data": "AAAA"}, "messages"),
    ]:
        assert generate(server, **body)["error"]["param"] == param


def test_what_the_server_says_of_itself(server, smollm):
    model, info = (call(server.port, f"/{x}_info")[1] for x in ("get_model", "server"))
    assert (model["model_path"], model["is_generation"]) == (str(smollm), True)
    assert info["version"] == call(server.port, "/version")[1]["version"]
    assert info["max_total_num_tokens"] >= info["context_length"] == 8192
    assert call(server.port, "/health_generate")[0] == call(server.port, "/ping")[0] == 200
    assert server.client.models.retrieve("alias").root == str(smollm)
