"""What other middleware, or the server, has put into the scope about a client."""

from typing import Any
from uuid import UUID

from starlette.authentication import AuthCredentials, UnauthenticatedUser
from starlette.types import Scope

from asyncguard._http.rules import known
from asyncguard._http.rules.fields import Headers

_NO_CREDENTIALS = (known.HARMLESS, known.PERSONAL, known.ORIGIN, known.SELECTING, known.TRACING)


def unkeyed_credential(scope: Scope, keyed: Headers) -> str | None:
    """Name a credential in the scope that none of the headers in the key can account for."""
    if (extensions := scope.get("extensions")) and (extensions.get("tls") or {}).get("client_cert_chain"):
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
