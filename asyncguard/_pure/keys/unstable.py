"""The error for an argument that cannot be part of a key."""

from inspect import Parameter

from .names import library_names
from .template import Field

# Any other class may have a subclass that is a record, so only a call can tell.
_NEVER_STABLE = frozenset(
    {
        "aiohttp.BaseRequest",
        "aiohttp.ClientSession",
        "asyncpg.Connection",
        "asyncpg.Pool",
        "httpx.BaseClient",
        "sqlalchemy.AsyncConnection",
        "sqlalchemy.AsyncSession",
        "sqlalchemy.Connection",
        "sqlalchemy.Session",
        "sqlite3.Connection",
        "starlette.BackgroundTasks",
        "starlette.HTTPConnection",
        "starlette.Response",
    }
)


def unstable_argument(function: str, field: Field, culprit: type) -> TypeError:
    return TypeError(
        f"{function}() cannot put {str(field)!r} in a key: a value of type {culprit.__qualname__} has no "
        f'stable text. If it does not affect the result, add ignore="{field.name}". If it does, name the '
        f'part that matters, as in key="...:{{{field}.id}}". '
        "A session that selects a tenant also needs Cache(partition=...)."
    )


def refuse_unstable_annotation(function: str, parameter: Parameter) -> None:
    cls = parameter.annotation
    if isinstance(cls, type) and not _NEVER_STABLE.isdisjoint(library_names(cls)):
        raise unstable_argument(function, Field(parameter.name), cls)
