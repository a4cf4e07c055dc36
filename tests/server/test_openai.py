"""The official client against a real model."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.http import call

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."


def chat(server, messages=QUESTION, **options):
    options = {"model": "m", "temperature": 0, "max_tokens": 20, **options}
    return server.client.chat.completions.create(messages=messages, **options)


def complete(server, prompt, **options):
    options = {"model": "m", "temperature": 0, "max_tokens": 5, **options}
    return server.client.completions.create(prompt=prompt, **options)


def test_chat(server):
    reply = chat(server, max_tokens=openai.omit)
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", ANSWER)
    assert (reply.object, reply.model, choice.finish_reason) == ("chat.completion", "m", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (37, 8)


def test_a_stream_has_the_documented_shape(server):
    first, *middle, last, usage = chat(server, stream=True, stream_options={"include_usage": True})
    assert (first.choices[0].delta.role, first.choices[0].delta.content) == ("assistant", "")
    assert "".join(chunk.choices[0].delta.content for chunk in [*middle, last]) == ANSWER
    assert {chunk.choices[0].finish_reason for chunk in middle} == {None}
    assert last.choices[0].finish_reason == "stop"
    assert (usage.choices, usage.usage.total_tokens, last.usage) == ([], 45, None)
    assert {(x.id, x.object) for x in (first, last, usage)} == {(first.id, "chat.completion.chunk")}
    _, text = call(server.port, "/v1/completions", {"prompt": "a", "max_tokens": 1, "stream": True})
    assert text.endswith("}\n\ndata: [DONE]\n\n")


def test_continuous_usage(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = complete(server, "One, two,", stream=True, stream_options=options)
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 4, 5, 5]


def test_a_stop_string_of_several_tokens_never_reaches_the_client(server):
    [whole] = chat(server, stop=["nce is Pa"]).choices
    pieces = [x.choices[0].delta.content for x in chat(server, stop="nce is Pa", stream=True)]
    assert "".join(pieces) == whole.message.content == "The capital of Fra"
    assert (whole.finish_reason, whole.stop_reason, whole.matched_stop) == (
        "stop",
        *["nce is Pa"] * 2,
    )
    kept = chat(server, stop="is", extra_body={"no_stop_trim": True})
    assert kept.choices[0].message.content == "The capital of France is"


def test_characters_that_span_tokens_arrive_whole(server):
    pieces = [x.choices[0].text for x in complete(server, "🌲" * 12, max_tokens=10, stream=True)]
    assert set("".join(pieces)) == {"🌲"}


def test_the_token_limit_is_reported(server):
    reply = chat(server, max_completion_tokens=3)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 3)
    assert list(chat(server, max_tokens=3, stream=True))[-1].choices[0].finish_reason == "length"


def test_the_next_turn_reuses_the_prompt_and_the_reply(server):
    def ask(messages, salt):
        return chat(server, messages, max_tokens=8, extra_body={"cache_salt": salt}).usage

    first = ask(QUESTION, "turns")
    turns = [*QUESTION, {"role": "assistant", "content": ANSWER}, {"role": "user", "content": "Hi"}]
    assert first.prompt_tokens_details.cached_tokens == 0
    assert ask(turns, "turns").prompt_tokens_details.cached_tokens == first.total_tokens - 1
    assert ask(turns, "other").prompt_tokens_details.cached_tokens == 0


def test_choices_streamed_and_whole_agree(server):
    options = {"n": 3, "temperature": 1.5, "seed": 4, "max_tokens": 8, "logprobs": True}
    whole = chat(server, top_logprobs=2, **options)
    texts, logprobs = [""] * 3, [[], [], []]
    for chunk in chat(server, top_logprobs=2, stream=True, **options):
        [choice] = chunk.choices
        texts[choice.index] += choice.delta.content
        logprobs[choice.index] += choice.logprobs.content if choice.logprobs else []
    assert texts == [choice.message.content for choice in whole.choices]
    assert logprobs == [choice.logprobs.content for choice in whole.choices]
    assert len(set(texts)) == 3
    assert whole.usage.completion_tokens == sum(map(len, logprobs))
    entry = logprobs[0][0]
    assert (bytes(entry.bytes).decode(), len(entry.top_logprobs)) == (entry.token, 2)


def test_many_clients_each_get_the_bits_that_they_get_alone(server):
    def ask(i, salt):
        messages = [{"role": "user", "content": f"Tell me about the number {i}."}]
        options = {"temperature": i % 2, "seed": i, "max_tokens": 6, "logprobs": True}
        return chat(server, messages, extra_body={"cache_salt": salt}, **options).choices

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(ask, range(8), ["together"] * 8))
    assert together == [ask(i, f"alone {i}") for i in range(8)]


def test_continuing_a_message(server):
    messages = [*QUESTION, {"role": "assistant", "content": "The capital of France"}]
    for echo, expected in ((False, " is Paris."), (True, ANSWER)):
        reply = chat(server, messages, extra_body={"continue_final_message": True, "echo": echo})
        assert reply.choices[0].message.content == expected


def test_prompts_as_text_ids_and_lists(server):
    texts = ["The capital of France is", "1, 2, 3,"]
    ids = [call(server.port, "/tokenize", {"prompt": text})[1]["tokens"] for text in texts]
    expected = [complete(server, text).choices[0].text for text in texts]
    assert expected[0].startswith(" Paris")
    assert complete(server, ids[1]).choices[0].text == expected[1]
    for prompts in (texts, ids):
        reply = complete(server, prompts)
        assert [(x.index, x.text) for x in reply.choices] == list(enumerate(expected))
        assert reply.usage.prompt_tokens == sum(map(len, ids))
    assert complete(server, texts[1], max_tokens=openai.omit).usage.completion_tokens == 16


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("stream", [False, True])
def test_scoring_as_evaluation_harnesses_do(server, max_tokens, stream):
    prompt = "The capital of France is Paris"
    ids = call(server.port, "/tokenize", {"prompt": prompt})[1]["tokens"]
    reply = complete(server, [ids], echo=True, logprobs=1, max_tokens=max_tokens, stream=stream)
    [choice] = (next(iter(reply)) if stream else reply).choices
    table = choice.logprobs
    assert "".join(table.tokens) == choice.text == prompt + "." * max_tokens
    assert table.text_offset[:3] == [0, 3, 11]
    assert (table.token_logprobs[0], table.top_logprobs[0]) == (None, None)
    assert table.token_logprobs[5] == max(table.top_logprobs[5].values())
    assert table.token_logprobs[1] == table.top_logprobs[1][" capital"] < -3


def test_prompt_logprobs_and_token_ids(server):
    extra = {"prompt_logprobs": 1, "return_token_ids": True}
    reply = chat(server, extra_body=extra)
    [choice] = complete(server, reply.prompt_token_ids, extra_body=extra).choices
    assert choice.prompt_logprobs == reply.prompt_logprobs
    assert choice.token_ids == reply.choices[0].token_ids[:5]
    assert reply.prompt_logprobs[0] is None
    entry = reply.prompt_logprobs[1][str(reply.prompt_token_ids[1])]
    assert (set(entry), entry["decoded_token"]) == ({"logprob", "rank", "decoded_token"}, "system")


def test_truncation_is_reported(server):
    usage = chat(server, max_tokens=1, extra_body={"truncate_prompt_tokens": 30}).usage
    assert (usage.prompt_tokens, usage.prompt_tokens_details.truncated_tokens) == (30, 7)


def test_models_health_and_tokens(server):
    cards = server.client.models.list().data
    assert [(card.id, card.max_model_len > 1000) for card in cards] == [
        ("m", True),
        ("alias", True),
    ]
    assert chat(server, model="alias", max_tokens=1).model == "alias"
    with pytest.raises(openai.NotFoundError, match="'other' does not exist"):
        chat(server, model="other")
    assert call(server.port, "/health") == (200, "")
    _, tokens = call(server.port, "/tokenize", {"messages": QUESTION})
    assert tokens["count"] == len(tokens["tokens"]) == 37
    _, text = call(server.port, "/detokenize", {"tokens": tokens["tokens"]})
    assert text["prompt"].endswith("France?<|im_end|>\n<|im_start|>assistant\n")


def test_every_streamed_choice_echoes_the_scored_prompt(tiny_server):
    body = {"model": "m", "prompt": [5] * 400, "max_tokens": 1, "seed": 0}
    tiny_server.client.completions.create(**body)  # Cached, so that the second choice is quicker.
    chunks = tiny_server.client.completions.create(n=2, echo=True, logprobs=0, stream=True, **body)
    assert [len(chunk.choices[0].logprobs.tokens) for chunk in chunks] == [401, 401]
