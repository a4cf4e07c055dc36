"""Collects a request's tools, whichever dialect they came in."""

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from sapwood.chat.tools import ToolChoice
from sapwood.core.errors import RequestError
from sapwood.server.tools.custom import enforced_parameters, shown_parameters

logger = logging.getLogger(__name__)

MAX_NAME_CHARS = 128
MAX_GRAMMAR_CHARS = 128 << 10  # Of all of a request's custom tools.
MAX_LOGGED_TYPES = 64
LOADED = "You can now call these functions too:"

_logged_types: set[str] = set()


@dataclass(frozen=True)
class OfferedTool:
    """A tool as its client knows it. The model knows it as a function called `full_name`."""

    name: str
    param: str  # The field that holds it, such as tools[2], for errors.
    spec: dict[str, Any]  # Its `function`, as the prompt shows it.
    kind: Literal["function", "custom", "tool_search"] = "function"
    namespace: str | None = None
    is_strict: bool = False
    is_deferred: bool = False
    input_format: Any = None  # Of a custom tool.

    @property
    def full_name(self) -> str:
        return full_name(self.name, self.namespace)

    @classmethod
    def of(
        cls, given: Any, param: str, parameters: Any, namespace: str | None = None
    ) -> "OfferedTool":
        """A function whose name, description and switches are keys of `given`."""
        if not isinstance(given, dict) or not isinstance(name := given.get("name"), str):
            raise RequestError(f"{param} needs a name", param)
        if len(name) > MAX_NAME_CHARS:
            raise RequestError(f"{param} has a name of over {MAX_NAME_CHARS} characters", param)
        function = {
            "name": full_name(name, namespace),
            "description": given.get("description"),
            "parameters": parameters,
        }
        return cls(
            name,
            param,
            {"type": "function", "function": {k: v for k, v in function.items() if v is not None}},
            namespace=namespace,
            is_strict=given.get("strict") is True,
            is_deferred=given.get("defer_loading") is True,
        )

    @classmethod
    def custom(cls, given: Any, param: str, namespace: str | None = None) -> "OfferedTool":
        """A tool whose input is one text."""
        form = given.get("format") if isinstance(given, dict) else None
        tool = cls.of(given, param, shown_parameters(form, param), namespace)
        return replace(tool, kind="custom", input_format=form)


def full_name(name: str, namespace: Any) -> str:
    return f"{str(namespace)[:MAX_NAME_CHARS]}.{name}" if namespace else name


def skip_hosted(kind: Any) -> None:
    """Notes a type of tool that only its vendor can run, or that only its models were taught."""
    name = f"{kind!r:.60}"
    if name not in _logged_types and len(_logged_types) < MAX_LOGGED_TYPES:
        _logged_types.add(name)
        logger.warning("tools of the type %s are not supported, and are skipped", name)


class Toolset:
    """The tools that a prompt lists, and those that a reply may call.

    A tool that is loaded later is defined in the message that loads it. The list near the prompt's
    start stays as it was, and so does everything that is cached after it.
    """

    def __init__(self, tools: Iterable[OfferedTool] = (), *, can_load: bool = False) -> None:
        """Without a way to load them, deferred tools are listed like any other."""
        self.listed: list[dict[str, Any]] = []
        self.callable: list[dict[str, Any]] = []
        self.params: list[str] = []  # The field that each of `callable` came from.
        self._offered: dict[str, OfferedTool] = {}
        self._loaded: set[str] = set()
        self._num_grammar_chars = 0
        for tool in tools:
            if self._offered.setdefault(tool.full_name, tool) is not tool:
                problem = f"repeats the name {tool.full_name:.{MAX_NAME_CHARS}}"
                raise RequestError(f"{tool.param} {problem}", tool.param)
        defers = can_load and not all(x.is_deferred for x in self._offered.values())
        self.add([x for x in self._offered.values() if not (defers and x.is_deferred)])

    def __getitem__(self, name: str) -> OfferedTool:
        return self._offered[name]

    def get(self, name: str) -> OfferedTool | None:
        return self._offered.get(name)

    def add(self, tools: Iterable[OfferedTool]) -> None:
        """Makes tools callable, and lists them."""
        self.listed += [tool.spec for tool in tools if self._enable(tool)]

    def load(self, tools: Iterable[OfferedTool]) -> str:
        """Makes tools callable, and returns the text that defines them. Each is defined once."""
        shown = [x.spec["function"] if self._enable(x) else {"name": x.full_name} for x in tools]
        lines = [json.dumps(function, ensure_ascii=False) for function in shown]
        return "\n".join([LOADED, *lines]) if lines else "No functions were found."

    def choose(self, choice: ToolChoice) -> ToolChoice:
        """Lets a choice leave out a tool's namespace, and force a tool that is still deferred."""
        if choice.names is None:
            return choice
        by_name = {x.name: x for x in self._offered.values()} | self._offered
        if choice.is_named:
            self.add(by_name[x] for x in choice.names if x in by_name)
        names = [by_name[x].full_name if x in by_name else x for x in choice.names]
        usable = (x for x in names if x in self._loaded or x not in self._offered)
        return replace(choice, names=tuple(usable))

    def _enable(self, tool: OfferedTool) -> bool:
        """Makes a tool callable. Returns False if it already was."""
        if tool.full_name in self._loaded:
            return False
        self._loaded.add(tool.full_name)
        self._offered[tool.full_name] = tool
        function = tool.spec["function"] | ({"strict": True} if tool.is_strict else {})
        if tool.kind == "custom":
            self._num_grammar_chars += len(str(tool.input_format))
            if self._num_grammar_chars > MAX_GRAMMAR_CHARS:
                problem = f"over {MAX_GRAMMAR_CHARS} characters of grammars"
                raise RequestError(f"tools hold {problem}", "tools")
            function["parameters"] = enforced_parameters(tool.input_format, tool.param)
        self.callable.append(tool.spec | {"function": function})
        self.params.append(tool.param)
        return True


def read_choice(given: Any, parallel: bool | None) -> ToolChoice:
    """Reads OpenAI's `tool_choice`, which may name any kind of tool."""
    match given:
        case {"type": "allowed_tools", "allowed_tools": {"tools": [*tools]} as inner}:
            given = {"type": "allowed_tools", **inner, "tools": _functions(tools)}
        case {"type": "allowed_tools", "tools": [*tools]}:
            given = given | {"tools": _functions(tools)}
        case dict():
            given = next(iter(_functions([given])), given)
    return ToolChoice.parse(given, parallel)


def _functions(chosen: list[Any]) -> list[Any]:
    """Names each tool as its function is named, and leaves out the hosted ones."""
    functions: list[Any] = []
    for tool in chosen:
        match tool:
            case {"type": "function" | "custom", "name": str(name)} | {
                "custom": {"name": str(name)}
            }:
                functions.append({"function": {"name": full_name(name, tool.get("namespace"))}})
            case {"type": str(kind)} if kind not in ("function", "custom"):
                pass
            case _:
                functions.append(tool)
    return functions
