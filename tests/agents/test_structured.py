"""A random model, held to schemas and grammars."""

import json
import random
import re
from dataclasses import replace

import jsonschema
import pydantic
import pytest

from sapwood import EngineError, RequestError, SamplingParams, StructuredOutputsParams
from sapwood.chat.processor import ChatProcessor
from sapwood.core.constraints import Constraint
from sapwood.core.options import EngineOptions
from sapwood.engine.inputs.group import LIMITS
from sapwood.text import compiler
from sapwood.text.from_gguf import tokenizer_from_gguf
from sapwood.text.grammar_matcher import GrammarMatcher
from sapwood.text.lark import Lark
from sapwood.text.structured import add_answer
from sapwood.weights.gguf import read_gguf
from tests.support.data import public_files
from tests.support.http import call
from tests.support.runs import generate, open_llm

ASK = [{"role": "user", "content": "Well?"}]


@pytest.fixture(scope="module")
def llm(tiny):
    with open_llm(tiny, max_model_len=1024) as llm:
        yield llm


def held(max_tokens=300, seed=0, n=1, **wanted):
    options = {"temperature": 1.5, "max_tokens": max_tokens, "seed": seed, "n": n}
    return SamplingParams(structured_outputs=StructuredOutputsParams(**wanted), **options)


def texts(llm, **wanted):
    outputs = llm.generate("a", held(n=8, **wanted), use_tqdm=False)[0].outputs
    assert {output.finish_reason for output in outputs} == {"stop"}
    return [output.text for output in outputs]


def random_schema(rng, depth=0):
    low = rng.randint(-20, 20)
    leaves = [
        {"type": "boolean"},
        {"type": ["null", "string"], "maxLength": 5},
        {"type": "string", "minLength": 1, "maxLength": 6},
        {"type": "string", "pattern": "^T-[0-9]{2}(x|é)?$"},
        {"type": "string", "format": "date"},
        {"type": "integer", "minimum": low, "exclusiveMaximum": low + 30, "multipleOf": 3},
        {"type": "number", "minimum": low, "maximum": low + 0.5},
        {"enum": ["a b", "null", "7", "<|im_end|>", 'q"']},
        {"enum": [1, "1", None, {"k": [True]}]},
        {"anyOf": [{"type": "integer", "minimum": 10, "maximum": 99}, {"enum": ["5", "x"]}]},
        {"$ref": "#/$defs/small"},
    ]
    kind = rng.choice(["leaf", "leaf", "array", "object"]) if depth else "object"
    if kind == "leaf" or depth > 2:
        return rng.choice(leaves)
    if kind == "array":
        return {"type": "array", "items": random_schema(rng, depth + 1), "maxItems": 2}
    names = rng.sample(["a", "ab", "name", "é", "x y"], rng.randint(1, 3))
    schema = {"type": "object", "properties": {x: random_schema(rng, depth + 1) for x in names}}
    schema |= {"required": names[: rng.randint(0, 3)], "additionalProperties": False}
    small = {"type": "array", "items": {"const": 0}, "maxItems": 1}
    return schema if depth else schema | {"$defs": {"small": small}}


def test_every_finished_output_fits_its_schema(llm):
    schemas = [random_schema(random.Random(seed)) for seed in range(80)]
    params = [held(seed=i, json=schema) for i, schema in enumerate(schemas)]
    outputs = [x.outputs[0] for x in llm.generate(["a"] * 80, params, use_tqdm=False)]
    assert sum(output.finish_reason == "stop" for output in outputs) > 70
    for schema, output in zip(schemas, outputs, strict=True):
        if output.finish_reason == "stop":
            jsonschema.validate(json.loads(output.text), schema)


@pytest.mark.parametrize("form", ["hermes", "qwen3_coder", "llama3", "mistral", "pythonic"])
@pytest.mark.sweep(2)
def test_every_finished_call_fits_its_tool(llm, form, monkeypatch):
    template = "{{ messages[-1].content }}"  # Leaves the tools out, to keep the prompt short.
    options = EngineOptions("m", tool_call_parser=form, chat_template=template)
    monkeypatch.setattr(llm, "_chat", ChatProcessor(llm._input_processor.tokenizer, options))
    monkeypatch.setattr(
        "sapwood.chat.processor.with_tools_as_text", lambda messages, *_, **__: messages
    )
    num_calls = 0
    for seed in range(25):
        rng = random.Random(seed)
        schemas = {name: random_schema(rng) for name in ("f", "f.g")}
        tools = [{"function": {"name": k, "parameters": v}} for k, v in schemas.items()]
        params = SamplingParams(temperature=1.5, seed=seed, max_tokens=400, n=2)
        [reply] = llm.chat(ASK, params, tools=tools, tool_choice="required", use_tqdm=False)
        for output in reply.outputs:
            for each in output.message["tool_calls"] if output.finish_reason == "stop" else ():
                function, num_calls = each["function"], num_calls + 1
                jsonschema.validate(json.loads(function["arguments"]), schemas[function["name"]])
    assert num_calls > 40


class Leaf(pydantic.BaseModel):
    shade: bool
    count: int = pydantic.Field(ge=0, le=9)


def test_a_pydantic_class_is_a_schema(llm):
    for text in texts(llm, json=Leaf, disable_additional_properties=True):
        Leaf.model_validate_json(text)


TAG = {"begin": "<f>", "end": "</f>"}
NUMBERED = {"type": "tag", **TAG, "content": {"type": "regex", "pattern": "[0-9]"}}
SEPARATED = {"type": "tags_with_separator", "tags": [NUMBERED], "separator": ",", "at_least_one": 1}


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"regex": r"^\d{2}/(a|é)$"}, "[0-9]{2}/(a|é)"),
        ({"regex": ""}, ""),
        ({"choice": ["yes", "yes!", 'a"\n']}, 'yes!?|a"\n'),
        ({"grammar": 'start: "(" start? ")"'}, r"\(+\)+"),
        ({"grammar": 'root ::= item ("," item)?\nitem ::= [a-c]'}, "[a-c](,[a-c])?"),
        ({"json": {"const": [1, 2]}}, r"\[1, 2\]"),
        ({"json": {"const": [1]}, "whitespace_pattern": r"\n{1,2}"}, r"\[\n{0,2}1\n{0,2}\]"),
        ({"structural_tag": {"format": SEPARATED}}, r"<f>\d</f>(,<f>\d</f>)*"),
    ],
    ids=str,
)
def test_kinds_of_constraint(llm, wanted, pattern):
    assert all(re.fullmatch(pattern, text) for text in texts(llm, **wanted))


def test_a_structural_tag_binds_only_after_its_trigger(play):
    spec = {"structures": [{**TAG, "schema": {"const": 7}}], "triggers": ["<f"]}
    create = play("See <f>8</f>. Done.").client.completions.create
    extra = {"response_format": {"type": "structural_tag", **spec}}
    reply = create(model="m", prompt="a", temperature=0, max_tokens=40, extra_body=extra)
    assert reply.choices[0].text == "See <f>7</f>. Done."


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_jumping_changes_no_token_and_no_logprob(tiny, backend):
    schemas = [random_schema(random.Random(seed)) for seed in range(8)]
    jumping = [held(40, seed, json=schema) for seed, schema in enumerate(schemas)]
    scored = [replace(x, logprobs=2, prompt_logprobs=1) for x in jumping]
    stepping = [replace(x, allowed_token_ids=range(333)) for x in scored]  # Never jumps.
    small = {
        "kv_cache_memory_bytes": "24K" if backend == "native" else "48K",
        "max_num_batched_tokens": 9,
    }
    with open_llm(tiny, backend=backend, **small) as llm:
        a, b, c = (
            llm.generate(["a b c"] * 8, x, use_tqdm=False) for x in (jumping, scored, stepping)
        )
        assert llm._engine.core.scheduler.num_preemptions > 0
    for fast, slow in zip(a + b, c + c, strict=True):
        assert fast.outputs[0].token_ids == slow.outputs[0].token_ids
    if backend == "native":
        assert [(x.outputs, x.prompt_logprobs) for x in b] == [
            (x.outputs, x.prompt_logprobs) for x in c
        ]


SET = {"type": "array", "items": {"type": "string", "pattern": "^[ab]{1,3}$"}, "uniqueItems": True}


def test_checks_give_the_same_tokens_alone_together_and_under_speculation(llm, tiny, monkeypatch):
    refuses, refusals = GrammarMatcher.refuses, []
    monkeypatch.setattr(
        GrammarMatcher, "refuses", lambda *x: refusals.append(refuses(*x)) or refusals[-1]
    )
    params = [held(seed=seed, n=2, json=SET | {"minItems": 4, "maxItems": 4}) for seed in range(6)]
    prompts = ['["a", "a", "ab", "ab"]'] * len(params)
    together = llm.generate(prompts, params, use_tqdm=False)
    assert any(refusals)
    for output in (x for reply in together for x in reply.outputs):
        assert len(set(json.loads(output.text))) == 4
    stepping = [replace(x, allowed_token_ids=range(333)) for x in params]  # Never jumps.
    alone = [llm.generate(prompts[0], x, use_tqdm=False)[0] for x in stepping]
    drafts = {"method": "ngram", "num_speculative_tokens": 3}
    with open_llm(tiny, speculative_config=drafts) as drafting:
        drafted = drafting.generate(prompts, params, use_tqdm=False)
    ids = [[x.token_ids for y in run for x in y.outputs] for run in (together, alone, drafted)]
    assert ids[0] == ids[1] == ids[2]


def test_a_check_that_leaves_no_way_on_fails_its_request(llm):
    with pytest.raises(EngineError, match="breaks the schema"):
        llm.generate("a", held(json=SET | {"items": {"enum": [[1], [2]]}, "minItems": 3}))


def test_a_bodys_schemas_share_a_limit_on_time(play, monkeypatch):
    monkeypatch.setitem(LIMITS, "milliseconds of reading schemas, past the first", 0)
    schema = {"properties": {str(i): {"minimum": i} for i in range(200)}}
    body = {"text": ["a"] * 2, "sampling_params": [{"json_schema": json.dumps(schema)}] * 2}
    status, reply = call(play("").port, "/generate", body)
    assert status == 400 and "reading schemas" in str(reply)


def test_a_stop_string_inside_forced_text_ends_it_there(llm):
    output = llm.generate("a", replace(held(choice=["the lazy dog"]), stop="azy"))[0].outputs[0]
    assert (output.text, output.stop_reason) == ("the l", "azy")
    assert "dog" not in llm.get_tokenizer().decode(output.token_ids)


def test_a_grammar_that_other_fields_contradict_fails_its_request(llm):
    with pytest.raises(EngineError, match="no token can follow"):
        llm.generate("a", replace(held(choice=["Z"]), bad_words=["Z"]))


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        ({"json": {"type": "string", "pattern": "("}}, r"pattern '\(' is invalid: unclosed"),
        ({"json": {"$dynamicRef": "#a"}}, "dynamicRef"),
        ({"json": {"$ref": "urn:elsewhere"}}, "urn:elsewhere"),
        ({"json": {"not": {}}}, "no value fits"),
        ({"json": {"required": True, "x-guidance": {"lenient": True}}}, "required must be"),
        ({"json": {"type": "strin"}}, "type: strin"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 2}}, "no value fits"),
        ({"json": {"$ref": "#/nothing"}}, "nothing"),
        ({"json": {"$ref": "#"}}, "refers to itself"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": nested(70)}, "nesting; the limit is 64"),
        ({"json": "[" * 100_000}, "nesting"),
        ({"json": {"enum": list(range(400_000))}}, "characters; the limit is 2097152"),
        ({"json": {"properties": dict.fromkeys(map(str, range(2001)), True)}}, "2001 properties"),
        ({"regex": "a?" * 3000}, "6000 characters"),
        ({"regex": "\ud83d"}, "surrogate"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"choice": []}, "choice"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "what is this"}, "neither Lark nor GBNF"),
        ({"structural_tag": {"format": {"type": "tag"}}}, "lacks 'end'"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_enforced_is_refused_by_name(llm, wanted, cause):
    with pytest.raises(RequestError, match=cause):
        llm.generate("a", held(**wanted))


def test_long_chains_do_not_overflow_the_stack(llm):
    links = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(2400)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"2400": {}}}
    rules = "".join(f'a{i}:"x"a{i + 1}?\n' for i in range(3800))
    for wanted in ({"json": schema}, {"grammar": f'start: a0\n{rules}a3800:"y"'}):
        assert llm.generate("a", held(3, **wanted))[0].outputs[0].token_ids


def test_keywords_that_demand_nothing_are_accepted(llm):
    schema = {"const": "a", "format": "path", "uniqueItems": False, "propertyNames": {}}
    assert set(texts(llm, json=schema)) == {'"a"'}


def test_a_grammar_compiles_once_for_a_call(llm, monkeypatch):
    compile_grammar, compiled = compiler._compile, []
    monkeypatch.setattr(compiler, "_compile", lambda *x: compiled.append(x) or compile_grammar(*x))
    llm.generate(["a", "b"], [held(regex="once"), held(regex="once")])
    assert len(compiled) == 1
    with pytest.raises(RequestError, match="only to a chat"):
        generate(llm, "a", thinking_token_budget=1)


@pytest.mark.parametrize("path", public_files("gguf-vocab/*.gguf"))
@pytest.mark.sweep(4)
def test_forced_text_is_spelled_exactly_in_any_vocabulary(path):
    metadata = read_gguf(path).metadata
    tokenizer, text = tokenizer_from_gguf(metadata), "Hello  wörld</s>\n<|endoftext|> 🌲."
    grammars = compiler.GrammarCompiler(
        tokenizer, len(metadata["tokenizer.ggml.tokens"]), tokenizer.end_token_ids
    )
    has_bytes = metadata["tokenizer.ggml.model"] not in ("bert", "t5")
    for choice in (text, "Hello world.") if has_bytes else (" the world.",):
        lark = Lark("choice")
        grammar = lark.finish(add_answer(lark, StructuredOutputsParams(choice=[choice])))
        ids = grammars.compile(Constraint(grammar), jumps=True)[0].first_forced
        assert b"".join(map(tokenizer.token_bytes, ids)).decode() == choice
        assert tokenizer.control_ids.isdisjoint(ids)
    assert len(ids) == 3
