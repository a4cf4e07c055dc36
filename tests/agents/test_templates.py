import json
import re

import jinja2
import pytest
import transformers

from sapwood import LoadError, RequestError, SamplingParams
from sapwood.chat.calls.in_json import Hermes
from sapwood.chat.conversation import Conversation
from sapwood.chat.processor import ChatProcessor
from sapwood.chat.template import ChatTemplate
from sapwood.chat.token_marks import strip_marks
from sapwood.chat.tool_prompt import spell_out
from sapwood.core.options import EngineOptions
from sapwood.server.anthropic.bodies import CountBody
from sapwood.text.from_folder import tokenizer_from_folder
from tests.support.calls import TOOLS
from tests.support.data import public_files

USER = {"role": "user", "content": "Is <b>é</b> {{ safe }}?"}
TURNS = [USER, {"role": "assistant", "content": "Yes."}, USER]


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return tokenizer_from_folder(tiny)


def render(tokenizer, source, messages, **options):
    return ChatTemplate(tokenizer, source).render(Conversation(messages, **options))


@pytest.mark.parametrize("path", public_files("chat-templates/*.jinja"))
@pytest.mark.parametrize("continues", [False, True])
def test_prompts_equal_transformers(tiny, tokenizer, path, continues):
    messages = TURNS[:2] if continues else TURNS
    options = {"add_generation_prompt": not continues, "continue_final_message": continues}
    expected = transformers.AutoTokenizer.from_pretrained(tiny).apply_chat_template(
        messages, chat_template=path.read_text(), tokenize=False, enable_thinking=False, **options
    )
    variables = {"enable_thinking": False}
    assert render(tokenizer, str(path), messages, variables=variables, **options) == expected


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_text_parts_are_joined_for_every_role(tokenizer, role):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert (
        render(tokenizer, "{{ messages[0].content }}", [{"role": role, "content": parts}]) == "a\nb"
    )


def test_call_arguments_are_encoded_once_in_order_and_unescaped(tokenizer):
    arguments = '{"z": "<é>", "a": 1}'
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps(json.loads(arguments))}}
    message = {"role": "assistant", "content": None, "tool_calls": [call]}
    source = "{{ messages[0].tool_calls[0].function.arguments | tojson }}"
    assert render(tokenizer, source, [message]) == arguments


def test_developer_becomes_system_unless_the_template_knows_it(tokenizer):
    messages = [{"role": "developer", "content": ""}]
    assert render(tokenizer, "{{ messages[0].role }}", messages) == "system"
    assert render(tokenizer, "{# developer #}{{ messages[0].role }}", messages) == "developer"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_failing_template_refuses_the_request(tokenizer, source, cause):
    with pytest.raises(RequestError, match=cause):
        render(tokenizer, source, TURNS)


@pytest.mark.parametrize("override", ["{% if %}", "missing.jinja"])
def test_a_bad_override_is_refused_at_start_up(tokenizer, override):
    with pytest.raises(LoadError, match="template"):
        ChatTemplate(tokenizer, override)


def history(call_id="a1b2c3d4e", arguments=json.dumps):
    function = {"name": "weather", "arguments": arguments({"city": "Zürich <b>", "days": 2})}
    call = {"id": call_id, "type": "function", "function": function}
    return [
        USER,
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": "sunny"},
    ]


# The format of calls, whether the template lists tools, and how a reply's thinking begins.
CAPABILITIES = {
    "SmolLM3": ("hermes", False, "may open"),
    "Qwen2.5": ("hermes", True, None),
    "Qwen3-0.6B": ("hermes", True, "may open"),
    "Qwen3-Coder": ("qwen3_coder", True, None),
    "R1-Distill": ("hermes", False, "open"),
    "gemma-2": ("hermes", False, None),
    "Llama-3.1": ("llama3_json", True, None),
    "Phi-3.5": ("hermes", False, None),
    "Mistral-Nemo": ("mistral", True, None),
    "Seed-OSS": ("qwen3_coder", True, None),
    "GLM-4.7": ("hermes", False, "open"),
    "Kimi-K2-Thinking": ("hermes", False, "may open"),
    "LFM2.5": ("hermes", False, "may open"),
    "MiniMax-M2": ("hermes", False, "always open"),
    "Nemotron-3-Nano": ("qwen3_coder", True, "open"),
    "Qwen3.5": ("qwen3_coder", True, "open"),
    "DeepSeek-V3.1": ("hermes", False, "open"),
    "DeepSeek-V4": ("hermes", False, "open"),
    "gemma-4": ("hermes", False, None),
    "granite-4.1": ("hermes", True, None),
    "Ministral-3": ("mistral", True, "may open"),
    "muse-glimmer": ("hermes", False, None),
    "gpt-oss": ("hermes", False, None),
    "Laguna": ("hermes", False, "open"),
    "Hy3": ("hermes", False, None),
}


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        pytest.param(*file.values, expected, marks=file.marks, id=name)
        for name, expected in CAPABILITIES.items()
        for file in public_files(f"chat-templates/*{name}*.jinja")
    ],
)
def test_what_is_found_in_known_templates(tokenizer, path, expected):
    chat = ChatProcessor(tokenizer, EngineOptions("m", chat_template=str(path)))
    form, is_native, thinking = expected
    assert chat.capabilities.format_name == form
    assert chat.capabilities.template_has_tools == is_native
    assert chat.capabilities.takes_parallel_calls == (form != "llama3_json")
    assert chat.capabilities.has_system_role == ("gemma-2" not in path.name)
    for is_on in (True, False):
        conversation = Conversation([USER], variables={"enable_thinking": is_on})
        found = chat.turn(conversation, SamplingParams()).reply_format.thinking
        if thinking == "always open":
            assert found.is_open and found.budget == (None if is_on else 0)
        else:
            state = found and ("open" if found.is_open else "may open")
            assert state == (thinking if is_on else None)


@pytest.mark.parametrize("path", public_files("chat-templates/*.jinja"))
def test_tools_results_and_reasoning_in_published_templates(tiny, tokenizer, path):
    chat = ChatProcessor(tokenizer, EngineOptions("m", chat_template=str(path)))

    def reference(messages, **options):
        return transformers.AutoTokenizer.from_pretrained(tiny).apply_chat_template(
            messages,
            chat_template=path.read_text(),
            tokenize=False,
            add_generation_prompt=True,
            **options,
        )

    prompt = chat.prompt(Conversation(history(), TOOLS))
    if chat.capabilities.template_has_tools:
        assert prompt == reference(history(arguments=dict), tools=TOOLS)
        assert "sunny" in chat.prompt(Conversation(history("call_from_elsewhere"), TOOLS))
    else:
        has_system = chat.capabilities.has_system_role
        messages = Conversation(history()).messages
        spelled = spell_out(messages, TOOLS, Hermes(), has_system_role=has_system)
        assert prompt == strip_marks(reference(spelled))
        for text in (
            "The forecast.",
            '"arguments": {"city": "Zürich <b>"',
            "weather returned:\nsunny",
        ):
            assert text in prompt
        try:  # The template by itself gives the same text as in transformers, or the same error.
            expected = reference(history(arguments=dict), tools=TOOLS)
        except jinja2.TemplateError as error:
            with pytest.raises(RequestError, match=re.escape(str(error))):
                chat.template.render(Conversation(history(), TOOLS))
        else:
            assert chat.template.render(Conversation(history(), TOOLS)) == expected


def test_a_pythonic_template_is_recognised_and_an_unknown_one_gets_the_generic_prompt(tokenizer):
    source = (
        "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        "[{{ c.function.name }}(KEYS)]{% endfor %}{% endfor %}"
    )
    keys = "{% for k in c.function.arguments %}{{ k }}=1{% endfor %}"
    for text, expected in ((keys, ("pythonic", True)), ("?", ("hermes", False))):
        capabilities = ChatProcessor(
            tokenizer, EngineOptions("m", chat_template=source.replace("KEYS", text))
        ).capabilities
        assert (capabilities.format_name, capabilities.template_has_tools) == expected


@pytest.mark.parametrize("path", public_files("chat-templates/*Mistral-Nemo*.jinja"))
def test_neighbours_are_joined_for_a_template_whose_roles_must_alternate(tokenizer, path):
    def said(role, text):
        return {"role": role, "content": text}

    opening = [said("system", "A"), said("developer", "B"), said("user", "C")]
    prompt = render(tokenizer, str(path), [*opening, *history(), said("user", "D")], tools=TOOLS)
    assert f"C\n\n{USER['content']}" in prompt and "sunny\n\nD" in prompt
    assert "A\n\nB\n\nC" in render(tokenizer, str(path), opening)


def test_claude_codes_changing_first_block_stays_out_of_the_prompt():
    system = [{"type": "text", "text": x} for x in ("x-anthropic-billing-header: cch=1f;", "Help.")]
    assert (
        CountBody(system=system, messages=[USER]).conversation().messages[0]["content"] == "Help."
    )
