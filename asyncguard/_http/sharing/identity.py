"""Who a request is from: its user, session or certificate, and its partition.

The app may set the partition only once the request is inside it. Such a page is kept under `ANY_PARTITION`,
whose tags every tenant's invalidations change as well. Tenants are then told apart by the key alone.
"""

from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any
from uuid import UUID

from starlette.authentication import AuthCredentials, UnauthenticatedUser
from starlette.types import Scope

from asyncguard._core.context.partition import ANY_PARTITION
from asyncguard._core.engine import Engine
from asyncguard._http.rules import known
from asyncguard._http.rules.fields import Headers

_NO_CREDENTIALS = (known.HARMLESS, known.PERSONAL, known.ORIGIN, known.SELECTING, known.TRACING)


class Tenants:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.is_set_inside = False  # the app has been seen to replace a partition that was set outside

    def present(self) -> str:
        """The prefix of this context's partition. Empty if there is none, or if its function raises."""
        try:
            return self._engine.prefix()
        except Exception:
            return ""

    def are_unknown(self) -> bool:
        partition = self._engine.partition
        if partition is None or self.is_set_inside:
            return self.is_set_inside
        return _is_unset(partition)

    def of_tags(self) -> str:
        return ANY_PARTITION if self.are_unknown() else self._engine.prefix()

    def of_keys(self) -> str:
        """It begins as `of_tags`, since a load takes the partition of its later tags from its key."""
        return ANY_PARTITION + self.present() if self.are_unknown() else self._engine.prefix()

    def is_held_by(self, holder: object, value: object) -> bool:
        """Whether a variable or an entry holds the partition, and nothing more."""
        if (partition := self._engine.partition) is None:
            return False
        if getattr(partition, "__self__", None) is holder:
            return True
        try:
            return type(value) in (str, int, UUID) and str(value) == str(partition())
        except Exception:
            return False


def _is_unset(partition: Callable[[], Any]) -> bool:
    """Whether it raises, or gives what it would in a context in which nothing has been set."""
    if isinstance(variable := getattr(partition, "__self__", None), ContextVar):
        return variable.get(ANY_PARTITION) is ANY_PARTITION
    try:
        value = partition()
    except Exception:
        return True
    try:
        return bool(Context().run(partition) == value)
    except Exception:
        return False


def unkeyed_credential(scope: Scope, keyed: Headers) -> str | None:
    """Name a credential in the scope that none of the headers in the key can account for."""
    tls = (extensions := scope.get("extensions")) and extensions.get("tls")
    if tls and (tls.get("client_cert_chain") or tls.get("client_cert_name")):
        return "client-certificate"
    if scope.get("session") and not any(name == b"cookie" for name, _ in keyed):
        return "session"
    if "user" in scope and is_authenticated(scope["user"]) and not _accounts_for_user(scope, keyed):
        return "user"
    return None


def _accounts_for_user(scope: Scope, keyed: Headers) -> bool:
    """Nothing says which header a user came from. One with an id has that in the key as well, so any
    header of the rule's own will do. For one without, it must be a known credential.
    """
    names = [name for name, _ in keyed if not any(name in each for each in _NO_CREDENTIALS)]
    return any(user_id(scope) or name == b"cookie" or name in known.CREDENTIALS for name in names)


def user_id(scope: Scope) -> str:
    user = scope.get("user")
    if not is_authenticated(user):
        return ""
    if isinstance(user, str | int):
        return ascii(user)
    for name in ("identity", "id", "username"):
        value = _attribute(user, name, None)
        if isinstance(value, str | int | UUID) and value != "":
            return ascii(value)
    return ""


def session_state(scope: Scope) -> str | None:
    """Changes when the app writes to the session."""
    return repr(scope["session"]) if "session" in scope else None


def is_authenticated(user: object) -> bool:
    return user is not None and bool(_attribute(user, "is_authenticated", True))


def is_bare_guest(value: Any) -> bool:
    """Starlette's own words for a guest, with nothing added."""
    if type(value) is AuthCredentials:
        return vars(value) == {"scopes": []}
    return type(value) is UnauthenticatedUser and not vars(value)


def _attribute(user: object, name: str, default: object) -> object:
    try:
        return user.get(name, default) if isinstance(user, dict) else getattr(user, name, default)
    except NotImplementedError:  # Starlette's BaseUser, for what a subclass leaves out
        return default
