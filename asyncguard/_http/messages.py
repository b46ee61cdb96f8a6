"""The ASGI messages of a response."""

from starlette.types import Message

START, BODY = "http.response.start", "http.response.body"


def rereadable(head: Message) -> Message:
    """An app may give its headers as an iterator, and a look at them would leave none for the client."""
    return {**head, "headers": list(head.get("headers", ()))}
