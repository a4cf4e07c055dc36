"""The grammar of the items of a choice of arrays."""

from typing import TYPE_CHECKING, NamedTuple

from sapwood.text.any_order import MAX_COUNT, Member, Members, in_any_order
from sapwood.text.json_schema.choice import Choice, both
from sapwood.text.lark import one_of

if TYPE_CHECKING:
    from sapwood.text.values import ValueGrammar

MAX_LISTED = 56  # Distinct values, each with a bit of a rule's parameter beside their count.
MAX_COUNTED = 256  # Unique items, of which each count takes a rule.


class ArrayItems(NamedTuple):
    """The grammar of an array's items, and the keywords that it leaves to be checked."""

    expression: str  # One or more items, or "" if there can be none.
    unchecked: tuple[str, ...] = ()


def array_items(values: "ValueGrammar", choice: Choice, *, checks_each: bool) -> ArrayItems:
    """With `checks_each`, an item that repeats another is refused as soon as it is finished."""
    lark, comma = values.lark, values.comma
    least, most = min(choice.least, MAX_COUNT), _most(values, choice)
    unchecked = ("contains",) * bool(choice.contains)
    if most == 0:
        return ArrayItems("", unchecked)
    is_unique = choice.is_unique and most != 1
    if is_unique and not choice.prefix and (listed := _listed(values, choice)):
        members = Members(optional=[Member(x) for x in listed], least=least, most=most)
        return ArrayItems(in_any_order(lark, members, comma, '""'), unchecked)
    item = "" if most is not None and most <= len(choice.prefix) else values.value(choice.items)
    match choice.contains:
        case [(terms, 1, None)] if least < 2 and not (most or choice.prefix or is_unique):
            found = values.value(both(choice.items, terms))
            return ArrayItems(f"({item} {comma})* {found} ({comma} {item})*")

    check = values.unique_check() if is_unique and checks_each else None
    length = len(choice.prefix) if most is None else min(len(choice.prefix), most)
    if check:
        length = max(length, min(max(least, most or 0), MAX_COUNTED))
    unchecked += ("uniqueItems",) * (is_unique and not check)
    starts: list[str] = []  # The first item, the first two, and so on.
    for index in range(max(length, 1)):
        start = " ".join([*starts[-1:], *[comma] * bool(starts), values.value(choice.item(index))])
        starts.append(lark.checked(start, check) if check and index else lark.rule(start))
    options = starts[max(least, 1) - 1 :]
    if most is None or most > len(starts):
        options, fewest = options[:-1], max(least - len(starts), 0)
        if check:
            name = lark.new_name()
            lark.define(f"{name}: {starts[-1]} | {lark.checked(f'{name} {comma} {item}', check)}")
            options.append(name)
            unchecked += ("minItems",) * bool(fewest) + ("maxItems",) * bool(most)
        else:
            counts = f"{{{fewest},{'' if most is None else most - len(starts)}}}"
            options.append(f"{starts[-1]} ({comma} {item}){counts}")
    return ArrayItems(one_of(options), unchecked)


def _most(values: "ValueGrammar", choice: Choice) -> int | None:
    """An array also ends before the first place that no value fits."""
    places = range(len(choice.prefix) + 1)
    end = next((i for i in places if values.choices.is_empty(choice.item(i))), None)
    limits = [x for x in (choice.most, end) if x is not None and x <= MAX_COUNT]
    return min(limits, default=None)


def _listed(values: "ValueGrammar", choice: Choice) -> list[str] | None:
    """Each value that an item can have, if they are a few scalars."""
    found: dict[tuple[str, object], Choice] = {}
    for each in values.choices.of(choice.items):
        listed, span = each.values, each.is_integer and each.multiples()
        if span and each.step and not each.off_steps and span[1] - span[0] < MAX_LISTED:
            listed = tuple(int(x * each.step) for x in range(span[0], span[1] + 1))
        if listed is None or each.unchecked:
            return None
        found |= {(each.kind, x): Choice(each.kind, (x,)) for x in listed}
    return [values.any_of([x], ()) for x in found.values()] if len(found) <= MAX_LISTED else None
