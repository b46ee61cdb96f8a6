"""Tags that read the loaded value. A list anywhere along a field's path gives a tag for each item."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from inspect import Parameter
from itertools import chain, product
from typing import Any, TypeAlias

from asyncguard._keys.compiler import Compiler
from asyncguard._keys.template import Field, Template, tag_text

MOST_RESULT_TAGS = 1000  # every hit in Redis checks them all

ResultTags = Callable[[Any, tuple[Any, ...], dict[str, Any]], tuple[str, ...]]
_Row: TypeAlias = tuple[tuple[Field, Any], ...]  # one value for each field

_COLLECTIONS = (list, tuple, set, frozenset, deque)


class TooManyTags(Exception):
    """The value must not be stored: an invalidation would miss it by any tag that was left out."""


def compile_result_tags(
    function: str, parameters: Sequence[Parameter], templates: Sequence[Template]
) -> ResultTags:
    compiled = [_compile(function, parameters, template) for template in templates]

    def result_tags(result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, ...]:
        if result is None:
            return ()
        tags: dict[str, None] = {}
        for fields, render in compiled:
            for row in map(dict, _rows(result, fields, 0)):
                tags |= dict.fromkeys(render(*map(row.__getitem__, fields), *args, **kwargs))
                if len(tags) > MOST_RESULT_TAGS:
                    raise TooManyTags(
                        f"its result has over {MOST_RESULT_TAGS:,} tags. "
                        'Give it one tag that covers all its items, such as tags="posts"'
                    )
        return tuple(tags)

    return result_tags


def _compile(
    function: str, parameters: Sequence[Parameter], template: Template
) -> tuple[list[Field], Callable[..., tuple[str, ...]]]:
    """The fields that read the result, and what renders their values, followed by the call's arguments."""
    fields = list(dict.fromkeys(field for field in template.fields if field.name == "result"))
    names = {field: f"_asyncguard_result{place}" for place, field in enumerate(fields)}
    flat = copy(template)
    flat.fields = [Field(names[field]) if field in names else field for field in template.fields]
    values = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in names.values()]
    return fields, Compiler(function, [*values, *parameters]).tags([flat])


def _rows(value: Any, fields: Sequence[Field], depth: int) -> Iterator[_Row]:
    """`value` is `depth` steps along the path of each of the fields.

    Fields that pass through one list read the same item. Separate lists give every combination.
    """
    by_step: defaultdict[str | None, list[Field]] = defaultdict(list)
    for field in fields:
        by_step[field.path[depth] if depth < len(field.path) else None].append(field)
    if _has_items(value, list(by_step)):
        return chain.from_iterable(_rows(item, fields, depth) for item in value if item is not None)
    parts: list[Iterable[_Row]] = [
        [((group[0], value),)] if step is None else _rows(group[0].step(value, step), group, depth + 1)
        for step, group in by_step.items()
    ]
    if len(parts) > 1:
        parts = list(map(_distinct, parts))
    return (sum(combination, ()) for combination in product(*parts))


def _distinct(rows: Iterable[_Row]) -> list[_Row]:
    """Repeats give no new tag, so the limit would not stop the combinations of two long lists."""
    return list({tuple((type(value), tag_text(value)) for _, value in row): row for row in rows}.values())


def _has_items(value: Any, steps: Sequence[str | None]) -> bool:
    if type(value) in _COLLECTIONS:
        return True
    if not isinstance(value, _COLLECTIONS) or hasattr(value, "_fields"):  # a named tuple is a record
        return False
    # So is a subclass that has what the template asks for: the attribute, or a text of its own.
    has_text = type(value).__str__ is not object.__str__
    return not any(has_text if step is None else hasattr(value, step) for step in steps)
