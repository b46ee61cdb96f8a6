"""Ending a call of the app whose response goes to no client: a reload, a check, or one that was discarded.

Litestar frees what a request has used, such as its database session, in `before_send` hooks. They stand
outside every middleware, so for such a call they have run too early, or on another scope.
"""

from starlette.types import Scope

from asyncguard._http.messages import BODY, START


async def end_unsent(scope: Scope, status: int) -> None:
    """`scope` is the call's own. The hooks see its status, by which they commit or roll back."""
    hooks = getattr(scope.get("litestar_app"), "before_send", ())
    for message in (
        {"type": START, "status": status, "headers": []},
        {"type": BODY, "body": b"", "more_body": False},
    ):
        for hook in hooks:
            await hook(message, scope)
