"""Turns `StructuredOutputsParams` into Lark."""

from collections.abc import Mapping
from typing import Any

from sapwood.core.constraints import StructuredOutputsParams
from sapwood.core.errors import RequestError, first_line
from sapwood.text.json_schema.budget import Budget, SchemaError
from sapwood.text.json_schema.choices import Choices, request_budget
from sapwood.text.lark import ANY_TEXT, Lark, literal, one_of, pattern
from sapwood.text.literals import Syntax
from sapwood.text.schemas import check_pattern, read_json_object, read_schema
from sapwood.text.values import ValueGrammar, unenforceable

MAX_GRAMMAR_CHARS = 64 << 10


def add_answer(lark: Lark, answer_format: StructuredOutputsParams) -> str:
    """Adds the rules for an answer in this format, and returns the expression that matches it."""
    param = answer_format.param
    if answer_format.json is not None or answer_format.json_object:
        schema = {"type": "object"} if answer_format.json_object else answer_format.json
        syntax = Syntax()
        if answer_format.whitespace_pattern and not answer_format.disable_any_whitespace:
            syntax = Syntax(",", ":", check_pattern(answer_format.whitespace_pattern, param))
        closes = answer_format.disable_additional_properties
        return _json(lark, schema, param, request_budget(), syntax, closes=closes)
    if answer_format.regex is not None:
        return _regex(answer_format.regex, param)
    if answer_format.choice is not None:
        _check_size(sum(len(text) + 1 for text in answer_format.choice), param)
        return one_of(map(literal, answer_format.choice))
    if answer_format.grammar is not None:
        return _grammar(lark, answer_format.grammar, param)
    return _StructuralTags(lark, param).root(read_json_object(answer_format.structural_tag, param))


def _json(
    lark: Lark, schema: object, param: str, budget: Budget, syntax: Syntax, *, closes: bool = False
) -> str:
    try:
        choices = Choices(read_schema(schema, param), budget)
        if choices.is_empty(choices.root):
            raise SchemaError("no value fits it")
    except SchemaError as error:
        raise unenforceable(param, error) from None
    values = ValueGrammar(lark, choices, param, syntax, keeps_order=True, closes=closes)
    return values.value(choices.root)


def _regex(regex: str, param: str) -> str:
    try:
        return pattern(check_pattern(regex, param))
    except UnicodeError:
        raise RequestError(f"{param} holds half of a UTF-16 surrogate pair", param) from None


def _grammar(lark: Lark, source: str, param: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    _check_size(len(source), param)
    try:
        return lark.embed(any_to_lark(source), param)
    except Exception as error:  # The converter raises nothing more specific.
        problem = first_line(error)
        raise RequestError(f"{param} is neither Lark nor GBNF: {problem}", param) from None


def _check_size(num_chars: int, param: str) -> None:
    if num_chars > MAX_GRAMMAR_CHARS:
        raise RequestError(
            f"{param} has {num_chars} characters; the limit is {MAX_GRAMMAR_CHARS}", param
        )


class _StructuralTags:
    """Structural tags in XGrammar's two shapes: `structures` with `triggers`, or a `format`."""

    def __init__(self, lark: Lark, param: str) -> None:
        self.lark, self.param, self._budget = lark, param, request_budget()

    def root(self, spec: dict[str, Any]) -> str:
        try:
            if "format" in spec:
                return self.expression(spec["format"])
            tags = [
                {**tag, "content": {"type": "json_schema", "json_schema": tag["schema"]}}
                for tag in spec["structures"]
            ]
            return self.triggered({**spec, "tags": tags})
        except KeyError as error:
            raise self.refusal(f"it lacks {error}") from None
        except (TypeError, AttributeError):
            raise self.refusal("one of its fields has the wrong type") from None

    def expression(self, spec: Mapping[str, Any]) -> str:
        lark, param = self.lark, self.param
        if spec.get("excludes") or spec.get("style", "json") != "json":
            raise self.refusal("excludes and style are not supported")
        match spec["type"]:
            case "const_string":
                return literal(spec["value"] + "")
            case "json_schema":
                return _json(lark, spec["json_schema"], param, self._budget, Syntax())
            case "regex":
                return _regex(spec["pattern"], param)
            case "grammar":
                return _grammar(lark, spec["grammar"], param)
            case "any_text":
                return ANY_TEXT
            case "sequence":
                if any(x["type"] in ("any_text", "triggered_tags") for x in spec["elements"][:-1]):
                    raise self.refusal("free text must come last in a sequence, or inside a tag")
                return lark.rule(" ".join(map(self.expression, spec["elements"])))
            case "or":
                return lark.rule(one_of(map(self.expression, spec["elements"])))
            case "tag":
                return self.tag(spec)
            case "triggered_tags":
                return self.triggered(spec)
            case "tags_with_separator":
                tag = lark.rule(one_of(map(self.tag, spec["tags"])))
                more = (
                    "" if spec.get("stop_after_first") else f"({literal(spec['separator'])} {tag})*"
                )
                return lark.rule(f"({tag} {more}){'' if spec.get('at_least_one') else '?'}")
        raise self.refusal(f"the type {spec['type']!r:.40} is not supported")

    def tag(self, spec: Mapping[str, Any], trigger: str = "") -> str:
        ends = spec["end"] if isinstance(spec["end"], list) else [spec["end"]]
        end = one_of(literal(text + "") for text in ends)
        if spec["content"]["type"] == "any_text" and any(ends):
            rest = self.lark.shortest(f"{self.expression(spec['content'])} {end}")
        else:
            rest = f"{self.expression(spec['content'])} {end}"
        return self.lark.rule(f"{literal(spec['begin'].removeprefix(trigger))} {rest}")

    def triggered(self, spec: Mapping[str, Any]) -> str:
        """Free text, in which a trigger must go on as one of the tags that begin with it."""
        bare, in_text = [], []
        for tag in spec["tags"]:
            trigger = next((x for x in spec["triggers"] if x and tag["begin"].startswith(x)), None)
            if trigger is None:
                raise self.refusal(f"no trigger begins the tag {tag['begin']!r:.40}")
            rest = self.tag(tag, trigger)
            bare.append(f"{literal(trigger)} {rest}")
            in_text.append(f"{self.lark.text_through(trigger)} {rest}")
        if not bare:
            raise self.refusal("it lists no tags")
        if spec.get("stop_after_first"):
            return one_of(bare if spec.get("at_least_one") else [*in_text, ANY_TEXT])
        first = one_of(bare) if spec.get("at_least_one") else ""
        return self.lark.rule(f"{first} {one_of(in_text)}* {ANY_TEXT}")

    def refusal(self, problem: str) -> RequestError:
        return RequestError(f"{self.param} is not a usable structural tag: {problem}", self.param)
