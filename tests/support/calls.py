"""Two tools, and the same two calls as each family of models writes them."""

import json

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1},
        "metric": {"type": "boolean"},
    },
    "required": ["city"],
}
NOTE = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "tags": {"type": "array", "items": {}}},
    "required": ["text"],
}
FUNCTIONS = [
    {"name": "weather", "description": "The forecast.", "parameters": WEATHER},
    {"name": "weather_note", "description": "Keeps a note.", "parameters": NOTE},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]

AWKWARD = 'a "b" \\ }]), 🌲\n</tool_call> [TOOL_CALLS] </think>'
CALLS = [
    ("weather", {"city": "Zürich", "days": 12, "metric": True}),
    ("weather_note", {"text": AWKWARD, "tags": [{"a": "]"}, None, -1.5]}),
]
_A, _B = (json.dumps(arguments, ensure_ascii=False) for _, arguments in CALLS)
_TAGS = '[{"a": "]"}, null, -1.5]'
SCRIPTS = {
    "hermes": f'<tool_call>\n{{"name": "weather", "arguments": {_A}}}\n</tool_call>\n'
    f'<tool_call>\n{{"name": "weather_note", "arguments": {_B}}}\n</tool_call>',
    "qwen3_coder": "<tool_call>\n<function=weather>\n<parameter=city>\nZürich\n</parameter>\n"
    "<parameter=days>\n12\n</parameter>\n<parameter=metric>\nTrue\n</parameter>\n</function>\n"
    f"</tool_call>\n<tool_call>\n<function=weather_note>\n<parameter=text>\n{AWKWARD}\n"
    f"</parameter>\n<parameter=tags>\n{_TAGS}\n</parameter>\n</function>\n</tool_call>",
    "llama3_json": f'{{"name": "weather", "parameters": {_A}}}; '
    f'{{"name": "weather_note", "parameters": {_B}}}',
    "llama3_json tagged": f'<|python_tag|>{{"name": "weather", "arguments": {_A}}}; '
    f'{{"name": "weather_note", "parameters": {_B}}}',
    "mistral": f'[TOOL_CALLS][{{"name": "weather", "arguments": {_A}, "id": "a1b2c3d4e"}}, '
    f'{{"name": "weather_note", "arguments": {_B}}}]',
    "mistral newer": f"[TOOL_CALLS]weather[ARGS]{_A}[TOOL_CALLS]weather_note[ARGS]{_B}",
    "pythonic": '[weather(city="Zürich", days=12, metric=True), '
    f"weather_note(text={json.dumps(AWKWARD, ensure_ascii=False)}, tags={_TAGS})]",
}
