"""Each format of calls and of thinking, through the engine and HTTP, in each dialect."""

import json
from unittest import mock

import jsonschema
import pytest

from sapwood import SamplingParams
from sapwood.chat.conversation import Conversation
from sapwood.text.compiler import GrammarCompiler
from tests.support.calls import CALLS, FUNCTIONS, SCRIPTS, TOOLS, WEATHER
from tests.support.dialects import DIALECTS, Answer, chat, tool_result

ASK = [{"role": "user", "content": "Well?"}]
THOUGHT = 'Perhaps {"name": 1} or [weather(…\n\nNo.'
THINKING = {
    "qwen3": f"<think>\n{THOUGHT}\n</think>\n\n",
    "deepseek_r1": f"{THOUGHT}\n</think>\n\n",
    "mistral": f"[THINK]{THOUGHT}[/THINK]",
}
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
JSON = '{"name": "<tool_call> </think>"}'

everywhere = pytest.mark.parametrize(
    ("dialect", "stream"), [(dialect, stream) for dialect in DIALECTS for stream in (False, True)]
)
each_format = pytest.mark.parametrize("form", SCRIPTS)


def parser(form):
    return form.split()[0]


@everywhere
@each_format
@pytest.mark.sweep(5)
def test_thinking_then_calls_or_an_answer(play, dialect, stream, form):
    for name, thinking in THINKING.items():
        options = {"tool_call_parser": parser(form), "reasoning_parser": name}
        server = play(thinking + SCRIPTS[form], **options)
        asked = {"qwen3": {"schema": SCHEMA}, "mistral": {"must_call": True}}.get(name, {})
        answer = dialect(server, ASK, stream, functions=FUNCTIONS, **asked)
        assert answer == Answer(THOUGHT, "", CALLS, "calls")
        assert len(set(answer.call_ids)) == 2
    server = play(thinking + JSON, **options)
    assert dialect(server, ASK, stream, functions=FUNCTIONS, schema=SCHEMA) == Answer(THOUGHT, JSON)


@each_format
def test_auto_leaves_text_alone(play, form):
    for text in ('[weather is {"fine"}] <tool_', '{"name": "Ada"}', "<thinking> \n", ""):
        server = play(text, tool_call_parser=parser(form), reasoning_parser="qwen3")
        assert chat(server, ASK, True, functions=FUNCTIONS) == Answer(text=text)


@everywhere
def test_text_before_a_call(play, dialect, stream):
    server = play("Let me see.\n\n" + SCRIPTS["hermes"], reasoning_parser="qwen3")
    assert dialect(server, ASK, stream, functions=FUNCTIONS) == Answer(
        "", "Let me see.", CALLS, "calls"
    )


@pytest.mark.parametrize("form", ["hermes", "qwen3_coder"])
def test_prose_after_a_call_ends_the_reply(play, form):
    script = (
        SCRIPTS[form].partition("</tool_call>")[0] + "</tool_call>\nThat should tell us, I think."
    )
    answer = chat(play(script, tool_call_parser=form), ASK, True, functions=FUNCTIONS)
    assert answer == Answer(calls=CALLS[:1], ending="calls")


def test_a_model_that_wants_prose_gives_the_schemas_answer_and_not_a_call(play):
    server = play("The answer.")
    logits, opener = (
        server.model._logits,
        server.engine.input_processor.tokenizer.token_id("<tool_call>"),
    )

    def prefer_a_call_to_json(written):
        (row := logits(written))[opener] = 400 * (not written)
        return row

    with mock.patch.object(server.model, "_logits", prefer_a_call_to_json):
        answer = chat(server, ASK, False, functions=FUNCTIONS, schema={"const": 1}, logprobs=True)
    assert answer == Answer(text="1")


def test_a_call_ends_qwens_thinking(play):
    server = play("<think>\nHm.\n" + SCRIPTS["hermes"], reasoning_parser="qwen3")
    assert chat(server, ASK, True, functions=FUNCTIONS) == Answer("Hm.", "", CALLS, "calls")


@each_format
def test_under_auto_a_call_is_held_to_its_tool(play, form):
    wrong = SCRIPTS[form].replace("12", "-3")
    wrong = wrong if form in ("pythonic", "llama3_json") else wrong.replace("weather", "feather", 1)
    server = play(wrong, tool_call_parser=parser(form))
    options = {"functions": FUNCTIONS[:1], "parallel_tool_calls": False, "max_tokens": 400}
    answer = chat(server, ASK, True, **options)
    assert answer.ending == "calls", answer.history
    [(name, arguments)] = answer.calls
    assert name == "weather"
    jsonschema.validate(arguments, WEATHER | {"additionalProperties": False})


@each_format
def test_tool_choice(play, form):
    server = play(SCRIPTS[form], tool_call_parser=parser(form))
    named = {"type": "function", "function": {"name": "weather"}}
    assert chat(server, ASK, True, functions=FUNCTIONS, tool_choice=named) == Answer(
        calls=CALLS[:1]
    )
    assert (
        chat(server, ASK, False, functions=FUNCTIONS, parallel_tool_calls=False).calls == CALLS[:1]
    )
    assert chat(server, ASK, False, functions=FUNCTIONS, tool_choice="none").calls == []


@everywhere
def test_output_cut_by_the_limit_says_so(play, dialect, stream):
    for script, asked in (
        (SCRIPTS["hermes"], {"functions": FUNCTIONS}),
        (JSON, {"schema": SCHEMA}),
    ):
        server = play(THINKING["qwen3"] + script, reasoning_parser="qwen3")
        whole = dialect(server, ASK, stream, **asked)
        for limit in (3, whole.num_tokens - 8, whole.num_tokens - 1):
            cut = dialect(server, ASK, stream, max_tokens=limit, **asked)
            assert (cut.ending, cut.num_tokens) == ("length", limit)
    assert dialect(server, ASK, stream, max_tokens=whole.num_tokens, **asked) == whole


def test_half_a_call_is_not_reported_as_a_call(play):
    server = play(SCRIPTS["hermes"])
    answer = chat(server, ASK, False, functions=FUNCTIONS, stop="days")
    assert answer.ending == "length"
    history = [*ASK, *answer.history, tool_result(chat, answer.call_ids[0], "not JSON", True)]
    assert chat(server, history, False, functions=FUNCTIONS).calls == CALLS


@everywhere
@pytest.mark.parametrize("schema", [None, SCHEMA])
def test_the_budget_closes_thinking_between_characters(play, dialect, stream, schema):
    server = play(f"<think>a{'🌲' * 40}\n</think>\n\n{JSON}", reasoning_parser="qwen3")
    assert dialect(server, ASK, stream, budget=6, schema=schema) == Answer("a🌲🌲", JSON)


def test_thinking_can_be_off_hidden_or_left_in_the_text(play):
    server = play(script := "<think>\nHm.\n</think>\n\nYes.", reasoning_parser="qwen3")
    assert chat(server, ASK, True, reasoning_effort="none").reasoning == ""
    assert chat(server, ASK, True, extra_body={"separate_reasoning": False}) == Answer(text=script)
    assert chat(server, ASK, True, extra_body={"include_reasoning": False}) == Answer(text="Yes.")
    usage = server.client.chat.completions.create(model="m", messages=ASK, temperature=0).usage
    assert usage.completion_tokens_details.reasoning_tokens == 6  # \n H m . \n </think>
    server = play("Hm, and no end", reasoning_parser="deepseek_r1")
    assert chat(server, ASK, True) == Answer("Hm, and no end")


def test_forced_tokens_go_in_as_one_chunk(play):
    key = "a_rather_long_name_for_a_key"
    schema = {"properties": {"a": {"type": "boolean"}, key: {"type": "boolean"}}}
    schema |= {"type": "object", "required": ["a", key], "additionalProperties": False}
    server = play(text := json.dumps({"a": True, key: False}))
    answer = chat(server, ASK, True, schema=schema)
    assert answer == Answer(text=text)
    assert len(server.model.batches) <= 4 and answer.num_tokens > 15


def test_each_choice_has_its_own_calls(play):
    create = play(SCRIPTS["hermes"]).client.chat.completions.create
    reply = create(model="m", messages=ASK, tools=TOOLS, n=2, seed=0)
    assert len({call.id for choice in reply.choices for call in choice.message.tool_calls}) == 4


@pytest.mark.parametrize("city", ["", "Bern"])
def test_a_raw_argument_may_end_without_its_newline(play, city):
    script = f"<tool_call>\n<function=weather>\n<parameter=city>\n{city}</parameter>\n"
    server = play(script + "</function>\n</tool_call>", tool_call_parser="qwen3_coder")
    assert chat(server, ASK, True, functions=FUNCTIONS).calls == [("weather", {"city": city})]


def test_a_tool_with_no_parameters_gets_no_arguments(play):
    function = {"name": "now", "parameters": {"type": "object", "properties": {}, "required": []}}
    server = play('<tool_call>\n{"name": "now", "arguments": {"a": 1}}\n</tool_call>')
    answer = chat(server, ASK, False, functions=[function], parallel_tool_calls=False)
    assert answer.calls == [("now", {})]


def test_a_token_is_judged_by_the_mask_that_follows_the_last_one(play):
    """After an accepted draft, only the drafter's copy of the matcher has computed that mask."""
    server = play("")
    tokenizer, size = server.service.models.tokenizer, server.engine.input_processor.vocab_size
    turn = server.service.chat.turn(
        Conversation([{"role": "user", "content": "Hi"}], TOOLS), SamplingParams()
    )
    compiler = GrammarCompiler(tokenizer, size, tokenizer.end_token_ids)
    matcher, prose = compiler.compile(turn.constraint, jumps=False)[0], tokenizer.token_id("The")
    assert not matcher.refuses(prose)
    matcher.follow([tokenizer.token_id("<tool_call>")])
    assert matcher.refuses(prose)
