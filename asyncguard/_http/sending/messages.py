"""The ASGI messages of a response."""

from starlette.types import Message, Scope

START, BODY = "http.response.start", "http.response.body"


def rereadable(head: Message) -> Message:
    """An app may give its headers as an iterator, and a look at them would leave none for the client."""
    return {**head, "headers": list(head.get("headers", ()))}


async def end_unsent(scope: Scope, status: int) -> None:
    """End a call whose response goes to no client: a reload, a check, or one that was discarded.

    Litestar frees what a request has used, such as its database session, in `before_send` hooks. They stand
    outside every middleware, so for such a call they have run too early, or on another scope. They commit
    or roll back by its status.
    """
    hooks = getattr(scope.get("litestar_app"), "before_send", ())
    for message in (
        {"type": START, "status": status, "headers": []},
        {"type": BODY, "body": b"", "more_body": False},
    ):
        for hook in hooks:
            await hook(message, scope)
