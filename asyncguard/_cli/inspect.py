"""`asyncguard inspect`."""

import re
from typing import Annotated

import typer

from asyncguard._cache import Cache
from asyncguard._cli import entries, pages
from asyncguard._cli.shared import (
    NAMESPACE,
    Failure,
    Json,
    Namespace,
    Partition,
    Url,
    Wait,
    advice_if_mistyped,
    with_cache,
)
from asyncguard._keys import text_key
from asyncguard._secrets import masked

_ASIDE = re.compile(r"\S+ [0-9a-f]{24}")  # the key of a variant, as this command and Redis show it
_WHY_MISSING = "It has not been asked for, has expired or was invalidated. A tenant's key needs --partition"


def inspect(
    name: Annotated[
        str,
        typer.Argument(
            metavar="KEY|URL", help="A key as f.key(...) gives it, such as user:42; or a page's URL or path."
        ),
    ],
    redis: Url = "",
    namespace: Namespace = NAMESPACE,
    partition: Partition = None,
    page: Annotated[bool, typer.Option("--page", help="It is a page, even if a key has this name.")] = False,
    most: Annotated[int, typer.Option(min=1, max=1000, help="The most copies of a page to show.")] = 10,
    wait: Wait = 2,
    json: Json = False,
) -> None:
    """Show an entry, or every stored copy of a page.

    To find a page, this scans Redis's keys and reads the beginning of every stored page.
    """

    async def work(cache: Cache) -> None:
        key = cache._engine.prefix() + (name if _ASIDE.fullmatch(name) else text_key(name))
        if not page:
            info = await entries.read(cache, key)
            if info.state != "missing" or info.lock_holder is not None:
                if (copy := pages.as_copy(info)) is not None:
                    return await pages.show_copy(cache, copy, wait, json)
                return await entries.show(cache, info, wait, json)
        if (address := pages.address_in(name)) is not None:
            return await pages.show(cache, address, most, wait, json)
        if page:
            raise Failure(f'{name} is not a URL or a path, such as "/products/42"')
        if name.startswith(f"{namespace}:"):
            advice = "Leave the namespace out of the key"
        else:
            advice = await advice_if_mistyped(cache) or _WHY_MISSING
        raise Failure(f"there is no entry {masked(key)} in the namespace {namespace}. {advice}")

    with_cache(work, redis, namespace, partition)
