import json

import pytest
import transformers

from sapwood import LoadError, RequestError
from sapwood.chat.conversation import Conversation
from sapwood.chat.template import ChatTemplate
from sapwood.text.from_folder import tokenizer_from_folder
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
