"""The grammar of a list whose members come in any order, and most of them only once.

A rule's parameter, which in llguidance is one 64-bit integer, holds what has come so far:

    | groups that have a member | required members | optional members | turn | count |
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from sapwood.text.lark import Lark, one_of

PARAMETER_BITS = 64
MAX_COUNT = 1 << 20  # No reply has more members.


class Member(NamedTuple):
    """One member of a list, as an expression of the grammar."""

    expression: str
    groups: int = 0  # A bit for each group that it is in.


@dataclass(frozen=True)
class Members:
    """What a list may and must hold, such as an object's keys.

    When the parameter's bits run out, required members keep their order, and optional ones can
    repeat.
    """

    ordered: Sequence[str] = ()  # Required, and in this order among themselves.
    required: Sequence[str] = ()
    optional: Sequence[Member] = ()
    repeated: Sequence[Member] = ()  # These come only after all of the ordered ones.
    num_groups: int = 0  # Each group needs one of its members.
    least: int = 0  # Of those that are not required.
    most: int | None = None

    @property
    def may_be_none(self) -> bool:
        return not (self.ordered or self.required or self.num_groups or self.least)

    @property
    def may_be_some(self) -> bool:
        has_others = bool(self.optional or self.repeated) and self.most != 0
        return bool(self.ordered or self.required) or has_others


def in_any_order(lark: Lark, members: Members, separator: str, end: str) -> str:
    """One or more members, then `end`."""
    has_state = members.required or members.optional or members.num_groups
    if has_state or members.least > 1 or members.most is not None:
        name = lark.new_name()
        for definition in _Rules(lark, members, name).definitions(separator, end):
            lark.define(definition)
        return lark.rule(f"{name}_member::0x0")
    if not members.repeated:
        return lark.rule(f"{f' {separator} '.join(members.ordered)} {end}")
    other = lark.rule(one_of(x.expression for x in members.repeated))
    firsts = [*members.ordered, *[other] * (members.least or not members.ordered)]
    return lark.rule(f"{f' {separator} '.join(firsts)} ({separator} {other})* {end}")


class _Rules:
    """Writes the parametric rules that take a list's members in any order."""

    def __init__(self, lark: Lark, members: Members, name: str) -> None:
        self._lark, self._members, self._name = lark, members, name
        self._least = min(members.least, MAX_COUNT)
        self._most = None if members.most is None or members.most > MAX_COUNT else members.most
        is_counted = self._least > 0 or self._most is not None
        count_bits = max(self._least, self._most or 1).bit_length() * is_counted
        room = PARAMETER_BITS - count_bits - members.num_groups
        room -= (len(members.ordered) + len(members.required)).bit_length()
        self._ordered = [*members.ordered, *members.required[room:]]
        self._required = members.required[:room]
        self._num_needed = members.num_groups + len(self._required)
        self._num_flags = min(self._num_needed + len(members.optional), members.num_groups + room)
        count_start = self._num_flags + len(self._ordered).bit_length()
        self._turn = f"[{self._num_flags}:{count_start}]"
        self._count = f"[{count_start}:{count_start + count_bits}]" if is_counted else ""

    def definitions(self, separator: str, end: str) -> list[str]:
        name, members = self._name, self._members
        in_turn = [f"eq({self._turn}, {len(self._ordered)})"] * bool(self._ordered)
        has_room = [f"lt({self._count}, {self._most})"] * (self._most is not None)
        needed = [f"is_ones([0:{self._num_needed}])"] * bool(self._num_needed)
        enough = [f"ge({self._count}, {self._least})"] * bool(self._least)
        after = f"{name}_count" if self._count else f"{name}_rest"

        options = [
            f"{self._lark.rule(x)} {name}_rest::incr({self._turn}) %if eq({self._turn}, {turn})"
            for turn, x in enumerate(self._ordered)
        ]
        options += [
            f"{self._lark.rule(x)} {name}_rest::set_bit({bit}) %if bit_clear({bit})"
            for bit, x in enumerate(self._required, members.num_groups)
        ]
        others = [(x, bit) for bit, x in enumerate(members.optional, self._num_needed)]
        for (expression, groups), bit in [*others, *((x, None) for x in members.repeated)]:
            conditions = in_turn if bit is None else []
            if bit is not None and bit < self._num_flags:
                groups, conditions = groups | 1 << bit, [f"bit_clear({bit})"]
            then = f"{after}::bit_or({groups:#x})" if groups else f"{after}::_"
            options.append(f"{self._lark.rule(expression)} {then}{_only_if(conditions + has_room)}")

        # A separator is allowed only while a member can follow it.
        lacks = [f"not({x})" for x in in_turn]
        lacks += [f"not(is_ones([{members.num_groups}:{self._num_needed}]))"] * bool(self._required)
        has_more = has_room
        if not members.repeated and self._num_flags == self._num_needed + len(members.optional):
            unused = f"not(is_ones([{self._num_needed}:{self._num_flags}]))"
            has_more = [*has_room, unused if members.optional else "not(true)"]
        goes_on = [_joined("or", [*lacks, _joined("and", has_more)])] if has_more else []
        rest = f"{end}{_only_if(in_turn + needed + enough)}"
        rest += f" | {separator} {name}_member::_{_only_if(goes_on)}"
        definitions = [f"{name}_member::_ : {' | '.join(options)}", f"{name}_rest::_ : {rest}"]
        counting = f"{name}_count::_ : {name}_rest::incr({self._count}){_only_if([])}"
        return definitions + [counting] * bool(self._count)


def _joined(operator: str, conditions: list[str]) -> str:
    return reduce(lambda a, b: f"{operator}({a}, {b})", conditions)


def _only_if(conditions: list[str]) -> str:
    """llguidance inlines a rule that has no condition, and loses the change to its parameter."""
    return f" %if {_joined('and', conditions or ['ge(_, 0)'])}"
