"""Keys for a function that loads many ids at once."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from inspect import Parameter
from typing import Any

from asyncguard._keys.codegen import VARIADIC, Arguments, FunctionBuilder
from asyncguard._keys.hints import id_type, item_annotation, parameters_of
from asyncguard._keys.names import display_name
from asyncguard._keys.plan import KeyPlan, ignored_names
from asyncguard._keys.template import Field, Template

_LISTS = (list, set, frozenset, range, deque, dict)


class BatchKeyPlan:
    """Pairs the template's one free field with the one parameter that holds the ids.

    `single` is the plan of the same function as if it took one id, named as the free field, in
    that parameter's place. Its member is that id, unless `member` says otherwise.
    """

    def __init__(
        self,
        func: Callable[..., Any],
        *,
        key: str,
        ignore: str | Iterable[str] = (),
        tags: str | Iterable[str] = (),
        member: str | None = None,
        guarded: bool = False,
    ) -> None:
        self._function = display_name(func)
        parameters = parameters_of(func)
        names = [parameter.name for parameter in parameters]
        ignored = ignored_names(self._function, ignore, names)
        template = Template(key, None, option="key")
        free = _free_field(template, names)
        holder = _ids_parameter(template, [p for p in parameters if p.name not in ignored])
        self._id_name, self._ids_name = free.name, holder.name
        self._position = names.index(holder.name)
        self._is_positional = holder.kind is not Parameter.KEYWORD_ONLY
        self._given_ids = FunctionBuilder(self._function, parameters).returning(holder.name)

        parameters[self._position] = holder.replace(
            name=free.name, annotation=item_annotation(holder.annotation, func)
        )
        # A tuple may be one composite id, unless the annotation rules that out.
        is_simple = id_type(parameters[self._position].annotation)
        self._lists = (*_LISTS, tuple) if is_simple else _LISTS
        if guarded and member is None:
            member = f"{{{free}}}"
        batch = parameters, free.name
        self.single = KeyPlan(
            func, key=key, ignore=ignored, tags=tags, member=member, guarded=guarded, batch=batch
        )
        self._keys = self.single.keys_over(free.name)

    def ids(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The ids of a call, as given. An iterator is used up, so call this once."""
        given = self._given_ids(*args, **kwargs)
        if isinstance(given, str | bytes | bytearray) or not isinstance(given, Iterable):
            raise TypeError(
                f"{self._function}() takes a list of ids as {self._ids_name!r}, not one "
                f"{type(given).__name__}. Put a single id in a list."
            )
        return list(given)

    def with_ids(self, args: tuple[Any, ...], kwargs: dict[str, Any], ids: Iterable[Any]) -> Arguments:
        """The same call for other ids: in a list, or in a tuple or set if the caller passed one."""
        given = type(self._given_ids(*args, **kwargs))
        container = given if given in (tuple, set, frozenset) else list
        return self._replace(args, kwargs, self._ids_name, container(ids))

    def with_id(self, args: tuple[Any, ...], kwargs: dict[str, Any], id: Any) -> Arguments:
        """The arguments that `single` takes for one id of this call."""
        return self._replace(args, kwargs, self._id_name, id)

    def spread(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Arguments]:
        """Arguments for `single`, once for each id if they hold a list where the id belongs."""
        is_positional = self._is_positional and self._position < len(args)
        given = args[self._position] if is_positional else kwargs[self._id_name]
        if not isinstance(given, self._lists):
            return [(args, kwargs)]
        return [self.with_id(args, kwargs, id) for id in given]

    def keys(self, args: tuple[Any, ...], kwargs: dict[str, Any], ids: Iterable[Any]) -> list[str]:
        args, kwargs = self.with_id(args, kwargs, ids)
        return self._keys(*args, **kwargs)

    def _replace(self, args: tuple[Any, ...], kwargs: dict[str, Any], name: str, value: Any) -> Arguments:
        if self._is_positional and self._position < len(args):
            return (*args[: self._position], value, *args[self._position + 1 :]), kwargs
        kwargs = dict(kwargs)
        kwargs.pop(self._ids_name, None)
        kwargs[name] = value
        return args, kwargs


def _free_field(template: Template, names: Sequence[str]) -> Field:
    free = list(dict.fromkeys(field for field in template.fields if field.name not in names))
    if len(free) != 1:
        raise template.error(
            f"must have exactly one field that is not a parameter, to stand for each id; it has "
            f'{", ".join(map(str, free)) or "none"}. For get_users(user_ids), write key="user:{{user_id}}".'
        )
    return free[0]


def _ids_parameter(template: Template, parameters: Sequence[Parameter]) -> Parameter:
    used = {field.name for field in template.fields}
    left = [parameter for parameter in parameters if parameter.name not in used]
    if len(left) != 1:
        raise template.error(
            "must leave out exactly one parameter, the list of ids; it leaves out "
            f"{', '.join(parameter.name for parameter in left) or 'none'}. "
            "Put every other parameter in the key or in ignore=."
        )
    holder = left[0]
    cannot_be_replaced = holder.kind is Parameter.POSITIONAL_ONLY and holder.default is not Parameter.empty
    if holder.kind in VARIADIC or cannot_be_replaced or id_type(holder.annotation):
        raise TypeError(
            f"cached_many needs {holder.name!r} to be an ordinary parameter that holds the ids, "
            f"such as {holder.name}: list[int]. For one id, use cached."
        )
    return holder
