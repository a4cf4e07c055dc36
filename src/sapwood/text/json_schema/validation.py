"""Says whether a finished value fits a schema, within a budget."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from sapwood.text.json_schema.budget import Budget
from sapwood.text.json_schema.choice import Choice, Subschema, Term, Terms, kind_of


class Validator:
    """Tests values against schemas that have been read."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget

    def holds(self, value: Any, terms: Terms, in_doubt: bool = True) -> bool:
        """`in_doubt` is the answer where it rests on a keyword that could not be read."""
        return all(self._fits(value, x, in_doubt == must) == must for x, must in terms)

    def _fits(self, value: Any, schema: Subschema, in_doubt: bool) -> bool:
        self._budget.spend()
        own = schema.own.get(kind_of(value))
        if own is None or (schema.is_partial and not in_doubt):
            return False
        return (
            self._fits_choice(value, own, in_doubt)
            and self.holds(value, schema.all_of, in_doubt)
            and all(
                any(self.holds(value, x, in_doubt) for x in branching.branches)
                for branching in schema.branchings
            )
            and (own.kind not in schema.unevaluated or self._fits_rest(value, schema, in_doubt))
        )

    def _fits_choice(self, value: Any, own: Choice, in_doubt: bool) -> bool:
        if not isinstance(value, list | dict):
            return own.allows(value, self._budget)
        if not own.has_room_for(len(value)):
            return False
        if isinstance(value, dict):
            return all(name in value for name in own.required) and all(
                self.holds(name, own.names, in_doubt)
                and self.holds(x, own.value_of(name, self._budget), in_doubt)
                for name, x in value.items()
            )
        for terms, least, most in own.contains:
            count = sum(self.holds(x, terms, in_doubt) for x in value)
            if count < least or (most is not None and count > most):
                return False
        return (not own.is_unique or are_unique(value)) and all(
            self.holds(x, own.item(i), in_doubt) for i, x in enumerate(value)
        )

    def _fits_rest(self, value: Any, schema: Subschema, in_doubt: bool) -> bool:
        """Checks the items or properties that no schema which the value fits has evaluated."""
        kind = kind_of(value)
        rest = dict(enumerate(value)) if kind == "array" else dict(value)
        for each in in_place(schema, lambda terms: self.holds(value, terms, in_doubt)):
            if kind in each.evaluates_all or (each is not schema and kind in each.unevaluated):
                return True
            if own := each.own.get(kind):
                rest = {k: x for k, x in rest.items() if not self._evaluates(own, k, x)}
        return all(self.holds(x, schema.unevaluated[kind], in_doubt) for x in rest.values())

    def _evaluates(self, own: Choice, key: Any, value: Any) -> bool:
        if own.kind == "array":
            return key < len(own.prefix) or any(self.holds(value, x.terms) for x in own.contains)
        patterns = (regex for x in own.other_keys for regex, _ in x.patterns)
        is_listed = own.lists_properties and key in own.properties
        return is_listed or any(x.matches(key, self._budget) for x in patterns)


def in_place(schema: Subschema, takes: Callable[[Terms], bool]) -> Iterator[Subschema]:
    """A schema, and those that it applies to the same value, through the branches that it takes."""
    seen, pending = {schema}, [schema]
    while pending:
        yield (each := pending.pop())
        taken = (x for branching in each.branchings for x in branching.branches if takes(x))
        terms: list[Term] = [*each.all_of, *(term for branch in taken for term in branch)]
        pending += (new := dict.fromkeys(x for x, must in terms if must and x not in seen))
        seen.update(new)


def are_unique(values: list[Any]) -> bool:
    return len(set(map(_comparable, values))) == len(values)


def _comparable(value: Any) -> Hashable:
    """Equal for values that JSON Schema takes as equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((name, _comparable(x)) for name, x in value.items())
    if isinstance(value, list):
        return "array", *map(_comparable, value)
    return kind_of(value), value
