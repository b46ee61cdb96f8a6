"""One `CacheMiddleware` inside another, such as a route's inside the app's."""

from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from asyncguard._http.rules.fields import lower_cased
from asyncguard._http.rules.stored import cache_tags
from asyncguard._http.sending.messages import START, rereadable

FILLING = "asyncguard.filling"


@dataclass(slots=True)
class Filling:
    """What a fill leaves in the scope.

    An inner middleware removes `Cache-Tag`, and its rule has tags of its own. It reports both here, or
    the outer copy of the page would outlive their invalidation.
    """

    page_key: str | None
    tags: set[str] = field(default_factory=set)

    def watching(self, app: ASGIApp) -> ASGIApp:
        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            async def note_tags(message: Message) -> None:
                if message["type"] == START:
                    message = rereadable(message)
                    self.tags.update(cache_tags(lower_cased(message["headers"])))
                await send(message)

            await app(scope, receive, note_tags)

        return watched
