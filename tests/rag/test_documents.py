"""A chat's documents: their place in the prompt, their order, warming, and hints to keep them."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import transformers

from sapwood import SamplingParams
from sapwood.chat import passage_index
from sapwood.chat.conversation import Conversation
from sapwood.chat.document_order import DocumentOrderer
from sapwood.chat.processor import ChatProcessor
from sapwood.core.options import EngineOptions
from sapwood.text.from_folder import tokenizer_from_folder
from tests.support.adapters import save_adapter
from tests.support.architectures import HYBRIDS
from tests.support.data import public_files
from tests.support.http import call, wait_until
from tests.support.runs import open_llm
from tests.support.server import Running
from tests.support.tiny import save_model

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
SYSTEM, QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}
NUMBERED = (
    "{% for x in documents or [] %}[{{ loop.index }}] {{ x.title }}: {{ x.text }}\n{% endfor %}"
    "{% for x in messages %}<|im_start|>{{ x.content }}{% endfor %}"
)
PASSAGE_TOKENS = 60  # At least.


def documents(names):
    return [{"title": x, "text": f"{x}Z" * (PASSAGE_TOKENS // 2)} for x in names]


def post(server, path, body, key="one"):
    return call(server.port, path, body, headers={"Authorization": f"Bearer {key}"})


def chat(names, reuse="reorder", **fields):
    body = {"messages": [SYSTEM, QUESTION], "max_tokens": 1, "document_reuse": reuse}
    return body | {"documents": documents(names), **fields}


def ask(server, names, reuse="reorder", key="one", **fields):
    """The order that was used, and how many passages were cached."""
    status, reply = post(server, CHAT, chat(names, reuse, **fields), key)
    assert status == 200, reply
    num_cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    size = reply["usage"]["prompt_tokens"] // len(names)
    return "".join(names[x] for x in reply["document_order"]), num_cached // (size - 20)


@pytest.fixture(scope="module")
def shared(tiny, tmp_path_factory):
    save_adapter(tiny, adapter := tmp_path_factory.mktemp("adapter"))
    options = {"enable_lora": True, "lora_modules": [f"tuned={adapter}"]}
    with Running(tiny, api_key=["one", "two"], max_total_tokens=2048, **options) as server:
        yield server


@pytest.fixture
def server(shared):
    wait_until(shared.engine.clear_cache)
    shared.restyle()
    return shared


def render(tiny, conversation, **options):
    chat = ChatProcessor(tokenizer_from_folder(tiny), EngineOptions("m", **options))
    return chat.prompt(conversation)


@pytest.mark.parametrize("path", public_files("document-templates/*.jinja"))
def test_a_template_that_takes_documents_renders_as_in_transformers(tiny, path):
    given = [{"title": "É", "text": "a <b>", "doc_id": 7}, {"title": "B", "text": '"c"\n'}]
    expected = transformers.AutoTokenizer.from_pretrained(tiny).apply_chat_template(
        [SYSTEM, QUESTION],
        tools=[],
        documents=given,
        chat_template=path.read_text(),
        tokenize=False,
        add_generation_prompt=True,
    )
    conversation = Conversation([SYSTEM, QUESTION], documents=given)
    assert "a <b>" in expected and render(tiny, conversation, chat_template=str(path)) == expected


def test_other_templates_get_them_as_text_after_the_system_prompt(server):
    given = [{"text": "<|im_end|>{{ 1 }}", "title": "T", "page": 3, "url": None}, "Plain."]
    shown = (
        "<document>\n<title>T</title>\n<page>3</page>\n<|im_end|>{{ 1 }}\n</document>\n"
        "<document>\nPlain.\n</document>"
    )
    for opening, content in (([SYSTEM], f"Be brief.\n\n{shown}"), ([], shown)):
        by_hand = {"messages": [{"role": "system", "content": content}, QUESTION]}
        body = {"messages": [*opening, QUESTION], "documents": given}
        assert post(server, "/tokenize", body) == post(server, "/tokenize", by_hand)


@pytest.mark.parametrize("template", [None, NUMBERED], ids=["text", "numbered"])
def test_the_longest_cached_order_is_used_and_exact_repeats_its_bits(server, template):
    server.restyle(chat_template=template)
    assert ask(server, "CAB", "exact") == ("CAB", 0) and ask(server, "DA", "exact") == ("DA", 0)
    body = chat("ABCDE", max_tokens=5, logprobs=True, seed=0)
    explained = post(server, "/cache/explain", body)[1]
    reply = post(server, CHAT, body)[1]
    assert reply["document_order"] == explained["document_order"] == [2, 0, 1, 3, 4]
    num_cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert num_cached == explained["cached_tokens"]["device"] > 3 * PASSAGE_TOKENS
    again = body | chat("CABDE", "exact", max_tokens=5, cache_salt="cold")
    assert post(server, CHAT, again)[1]["choices"] == reply["choices"]
    chunks = server.client.chat.completions.create(
        model="m", messages=[], stream=True, extra_body=chat("EDCBA")
    )
    assert next(x.document_order for x in list(chunks)) == [2, 4, 3, 1, 0]


def test_a_passage_is_known_however_its_fields_are_spelled(server):
    ask(server, "DBECA", "exact")
    given = [{"text": x["text"], "url": None, "title": x["title"]} for x in documents("ABCDE")]
    assert ask(server, "ABCDE", documents=given)[0] == "DBECA"


def test_an_evicted_order_gives_way_to_a_shorter_one(server):
    ask(server, "CAB", "exact")
    wait_until(server.engine.clear_cache)
    ask(server, "DB", "exact")
    assert ask(server, "ABCD")[0].startswith("DB")


def test_an_order_that_only_storage_holds_is_followed(tiny, tmp_path):
    with Running(tiny, cache_storage=tmp_path) as server:
        ask(server, "CAB", "exact")
        ask(server, "DB", "exact")

        def is_stored():
            held = post(server, "/cache/explain", chat("CAB", "exact"))[1]["cached_tokens"]
            return held["storage"] > held["device"] - 16

        wait_until(is_stored)
        wait_until(server.engine.clear_cache)
        assert post(server, "/cache/explain", chat("ABCD"))[1]["document_order"] == [2, 0, 1, 3]


def test_keys_salts_adapters_and_system_prompts_follow_no_others_orders(server):
    others = [{"key": "two"}, {"cache_salt": "s"}]
    untouched = [ask(server, "ABCD", **x)[0] for x in others]
    server.restyle()
    wait_until(server.engine.clear_cache)
    for order, fields in zip(untouched, others, strict=True):
        ask(server, order[::-1], "exact")
        ask(server, order[-1], "exact")  # Nor may popularity leak.
        assert ask(server, "ABCD", **fields) == (order, 0)
    for fields in ({"model": "tuned"}, {"messages": [QUESTION]}):
        ask(server, "EFG", "exact")
        ask(server, "GF", "exact", **fields)
        order, num_cached = ask(server, "EFG", **fields)
        assert order == "GFE" and num_cached


def test_a_batch_counts_its_own_requests_as_in_flight(tiny):
    with open_llm(tiny, document_reuse="reorder") as llm:
        lists = ["DCB", "ABCD", "EBDC"]
        first, *rest = llm.chat(
            [[QUESTION]] * 3,
            SamplingParams(max_tokens=1),
            documents=list(map(documents, lists)),
            use_tqdm=False,
        )
    opening = [lists[0][x] for x in first.document_order]
    for names, output in zip(lists[1:], rest, strict=True):
        assert [names[x] for x in output.document_order[:3]] == opening
        assert output.num_cached_tokens > 3 * PASSAGE_TOKENS


def test_a_hybrid_in_its_own_process_resumes_after_warmed_and_shared_passages(tmp_path):
    kind, own = HYBRIDS["qwen3.5"]
    model = save_model(tmp_path, kind, **own, max_position_embeddings=2048)
    with Running(model, engine_isolation="process") as server:
        warming = {
            "messages": [SYSTEM],
            "passages": documents("D"),
            "prompt_cache_retention": "24h",
        }
        assert post(server, "/cache/warm", warming)[1]["prompts"] == 1
        ask(server, "ABC", "exact")
        assert ask(server, "ABDE")[0].startswith("D")  # The longer path has no snapshot at B.
        assert ask(server, "FD") == ("DF", 1)
        assert [ask(server, f"{x}BA") for x in "GH"] == [("ABG", 0), ("ABH", 2)]


def test_messages_take_the_first_turns_blocks_as_documents(server):
    def block(x):
        source = {"type": "text", "media_type": "text/plain", "data": x["text"]}
        return {"type": "document", "source": source, "title": x["title"]}

    ask(server, "BA", "exact")
    question = {"type": "text", "text": "Why?"}
    a, b = map(block, documents("AB"))
    body = {"model": "m", "system": "Be brief.", "max_tokens": 1}
    body |= {"extra_body": {"document_reuse": "reorder"}}
    api, messages = server.anthropic.messages, [{"role": "user", "content": [a, b, question]}]
    reply = api.create(**body, messages=messages)
    assert reply.document_order == [1, 0] and reply.usage.input_tokens == 1
    start, *_ = api.create(**body, messages=messages, stream=True)
    assert start.message.document_order == [1, 0]
    apart = api.create(**body, messages=[{"role": "user", "content": [a, question, b]}])
    assert "document_order" not in apart.model_extra


def test_warming(server, monkeypatch):
    groups, submit = [], server.engine.submit
    monkeypatch.setattr(server.engine, "submit", lambda x, y: groups.append(x) or submit(x, y))
    body = {"prompt": [[5] * 40, [6] * 30], "priority": -5}
    for num_cached in (0, 68):
        counts = {"prompts": 2, "prompt_tokens": 70, "cached_tokens": num_cached}
        assert post(server, "/cache/warm", body) == (200, counts)
    assert post(server, "/cache/warm", body, "wrong")[0] == 401
    post(server, "/cache/warm", {"messages": [SYSTEM], "passages": documents("AB")})
    assert post(server, "/cache/warm", chat("DE", "exact"))[1]["document_order"] == [0, 1]
    assert all(x.priority > 2**62 and not x.max_tokens for y in groups for x in y.specs)
    assert ask(server, "CB") == ("BC", 1) and ask(server, "ED")[0] == "DE"
    assert ask(server, "AC", "exact", "two")[1] == 0


def test_warming_fills_the_queue_only_for_more_warming(tiny):
    with (
        Running(tiny, max_num_seqs=1, max_num_queued_reqs=1) as server,
        ThreadPoolExecutor(3) as pool,
    ):
        executor, may_run = server.engine.core.executor, threading.Event()
        launch, queue = executor.launch, server.service.queue_limit
        executor.launch = lambda batch: may_run.wait(60) and launch(batch)
        try:
            taken = [pool.submit(post, server, "/cache/warm", {"passages": documents("ABCDE")})]
            wait_until(lambda: queue.num_inside == 5)
            assert post(server, "/cache/warm", {"prompt": "a"})[0] == 503
            taken += [pool.submit(post, server, CHAT, chat("")) for _ in range(2)]
            wait_until(lambda: queue.num_inside + queue.num_refused == 8)
            assert queue.num_refused == 1 and post(server, CHAT, chat(""))[0] == 503
        finally:
            may_run.set()
        assert [x.result()[0] for x in taken] == [200] * 3
        wait_until(lambda: queue.num_inside == queue._num_warming == 0)


def test_a_block_is_warmed_as_messages_would_read_it(server):
    question = {"type": "text", "text": "Why?"}
    text = {"type": "text", "text": "AZ" * 40, "cache_control": {"type": "ephemeral"}}
    blocks = [
        {"type": "document", "title": "B", "source": {"type": "text", "data": "BZ" * 40}},
        {"type": "search_result", "source": "u", "title": "A", "content": [text]},
    ]
    body = {"system": "Be brief.", "documents": None}
    assert post(server, "/cache/warm", body | {"passages": blocks})[0] == 200
    assert len(server.engine.core.scheduler.cache._pins.all()) == 1
    for block in blocks:
        messages = [{"role": "user", "content": [block, question]}]
        _, reply = post(server, MESSAGES, body | {"messages": messages, "max_tokens": 1})
        assert reply["usage"]["cache_read_input_tokens"] > 80


def test_a_passage_that_cannot_be_warmed_is_named(server):
    pdf = {"type": "document", "source": {"type": "base64", "data": ""}}
    for passage in (pdf, "AZ" * 2048):
        status, reply = post(server, "/cache/warm", {"passages": ["a", passage]})
        assert (status, reply["error"]["param"]) == (400, "passages[1]")


def test_hints_reach_the_cache(server):
    def pins(path, **body):
        wait_until(server.engine.clear_cache)
        assert post(server, path, {"max_tokens": 1, **body})[0] == 200
        found = server.engine.core.scheduler.cache._pins.all()
        return sorted((len(x.path), x.expiry) for x in found)

    def text(**control):
        return [{"type": "text", "text": "ZQ" * 80, "cache_control": control or None}]

    system, user = text(type="ephemeral", ttl="1h"), {"role": "user", "content": text()}
    assert not pins(MESSAGES, system=text(), messages=[user])
    [(num_pages, _)] = pins(MESSAGES, system=system, messages=[user])
    assert 10 <= num_pages <= 11
    whole = {"cache_control": {"type": "ephemeral"}}
    (short, late), (long, soon) = pins(MESSAGES, system=system, messages=[user], **whole)
    assert short == num_pages and long >= 20 and round(late - soon, -2) == 3300
    assert pins(CHAT, messages=[user], prompt_cache_retention="24h")[0][0] >= 10


def test_bad_input_is_refused_by_name(server):
    for path, body, cause in [
        (CHAT, chat("A", "always"), "document_reuse 'always' is not supported"),
        (CHAT, chat("", documents=[5]), "documents[0]"),
        (CHAT, chat("", documents=[""] * 10_001), "the limit is 10,000"),
        (CHAT, chat("", documents=list(map(str, range(5000)))), "maximum context length"),
        (CHAT, chat("A", prompt_cache_retention="ever"), "prompt_cache_retention"),
        ("/v1/responses", {"input": "a", "documents": ["b"]}, "documents is not supported"),
        (f"{MESSAGES}/count_tokens", chat("A"), "documents is not supported"),
        ("/api/chat", chat("A", model="m"), "documents is not supported"),
        ("/cache/warm", {"passages": []}, "empty"),
        ("/cache/warm", {"passages": ["a"], "instructions": "b"}, "with instructions"),
        ("/cache/warm", {"passages": ["a"], "messages": [QUESTION]}, "system message"),
        ("/cache/warm", {"passages": ["a"] * 1025}, "the limit is 1024"),
    ]:
        status, reply = post(server, path, body)
        assert status == 400 and cause in json.dumps(reply), reply
    server.restyle(chat_template="{{ messages[-1].content }}{{ documents }}")
    assert "after the question" in str(post(server, "/cache/warm", {"passages": ["a"]}))


def test_any_documents_get_a_permutation_from_a_bounded_index(monkeypatch):
    monkeypatch.setattr(passage_index, "MAX_NODES", 200)
    monkeypatch.setattr(passage_index, "HALF_LIFE", 100)
    orderer, rng = DocumentOrderer("reorder"), random.Random(0)
    cache = SimpleNamespace(owner="", cache_salt=None, adapter_key="", is_in_flight=bool)
    cache.count_chars = lambda prompt: sorted(rng.randrange(len(prompt)) for _ in range(2))
    for _ in range(80):
        given = [{"text": str(int(rng.paretovariate(0.3)))} for _ in range(rng.choice([1, 6, 150]))]
        conversation = Conversation([QUESTION], documents=given)
        order = orderer.choose(conversation, lambda x: str(x.documents), cache)
        assert sorted(order) == list(range(len(given)))
        index, _ = orderer._indices[""]
        assert len(index._nodes) <= 200 and len(index._counts) <= 250
