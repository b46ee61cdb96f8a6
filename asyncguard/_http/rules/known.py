"""The names in `known.toml`, by what they mean."""

import fnmatch
import re
import tomllib
from collections.abc import Iterable
from importlib.resources import files

SOFTWARE = tomllib.loads((files(__package__) / "known.toml").read_text(encoding="utf-8"))


class Names:
    """Names and shell-style patterns. `name in names` takes bytes, as a client has sent them."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.texts = tuple(texts)
        # Each also stands for itself: in "filter[name]" the brackets are no pattern.
        self.exact = frozenset(text.encode() for text in self.texts)
        patterns = [fnmatch.translate(text) for text in self.texts if not set(text).isdisjoint("*?[")]
        self._match = re.compile("|".join(patterns).encode() or b"(?!)").fullmatch

    def __contains__(self, name: bytes) -> bool:
        return name in self.exact or self._match(name) is not None


def _all(meaning: str) -> Names:
    return Names(name for software in SOFTWARE.values() for name in software.get(meaning, ()))


HARMLESS = _all("harmless")
PERSONAL = _all("personal")
TRACING = _all("tracing")
ORIGIN = _all("origin")
SELECTING = _all("selecting")
CREDENTIALS = _all("credentials")
COOKIES = _all("cookies")
CREDENTIAL_COOKIES = _all("credential_cookies")
SCOPE = _all("scope")
TENANTS = _all("tenants")
VARIABLES = _all("variables")
VARIABLE_NAMES = _all("variable_names")
CREDENTIAL_QUERY = _all("credential_query")
