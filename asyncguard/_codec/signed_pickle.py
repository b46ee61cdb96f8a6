"""A codec for any picklable object."""

import hmac
import io
import pickle
from typing import Any

from asyncguard._codec.contract import Undecodable, Unencodable, name_of
from asyncguard._codec.libraries import refuse_orm_row

_MIN_SECRET_BYTES = 16
_SIGNATURE_BYTES = 32
# Fixed, so that a newer Python does not write what an older one in the same fleet cannot read.
_PROTOCOL = 5
# Keeps these signatures apart from any others that the application makes with the same secret.
_PURPOSE = b"asyncguard.SignedPickle\0"


def is_signed_pickle(payload: bytes) -> bool:
    """By its looks alone."""
    return payload.startswith(pickle.PROTO + bytes([_PROTOCOL]), _SIGNATURE_BYTES) and payload.endswith(
        pickle.STOP
    )


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self._allowed: set[type] = set()

    def reducer_override(self, obj: Any) -> Any:
        """Pickle calls it for every object that is not of a built-in type, at any depth."""
        if (cls := type(obj)) not in self._allowed:
            refuse_orm_row(cls)
            self._allowed.add(cls)
        return NotImplemented


class SignedPickle:
    """Stores any picklable object but an ORM's row, signed with HMAC-SHA256 over its key and pickle.

    Nothing is unpickled before its signature is verified, so only a holder of `secret` can make a
    process run code, and an entry copied to another key is a miss. Entries are not encrypted.

    Pickle does not notice changed fields, so set `version=` when a class changes.

    Args:
        secret: At least 16 bytes, such as from `secrets.token_hex(32)`, and the same in every process.
            Changing it makes every entry a miss.
    """

    def __init__(self, secret: str | bytes) -> None:
        raw = secret.encode(errors="surrogatepass") if isinstance(secret, str) else secret
        if not isinstance(raw, bytes):
            raise TypeError(f"SignedPickle's secret must be str or bytes, not {type(secret).__name__}.")
        if len(raw) < _MIN_SECRET_BYTES:
            raise ValueError(
                f"SignedPickle's secret must have at least {_MIN_SECRET_BYTES} bytes, and has {len(raw)}. "
                "Make one with `secrets.token_hex(32)` and give every process the same."
            )
        self._keyed = hmac.new(raw, _PURPOSE, "sha256")

    def __repr__(self) -> str:
        return "SignedPickle(<secret>)"

    # So that one made for each call of `get_or_load` finds the copies that the last one left in memory.
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._keyed.digest() == other._keyed.digest()

    def __hash__(self) -> int:
        return hash(self._keyed.digest())

    def encode(self, value: Any, key: str) -> bytes:
        file = io.BytesIO()
        try:
            _Pickler(file).dump(value)
        except Unencodable:
            raise
        except Exception as error:
            raise Unencodable(name_of(type(value)), f"pickling it raised {type(error).__name__}") from None
        pickled = file.getvalue()
        return self._sign(key, pickled) + pickled

    def decode(self, payload: bytes, key: str) -> Any:
        view = memoryview(payload)
        signature, pickled = view[:_SIGNATURE_BYTES], view[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._sign(key, pickled)):
            raise Undecodable("the signature does not match")
        try:
            return pickle.loads(pickled)
        except Exception as error:
            raise Undecodable(f"unpickling raised {type(error).__name__}") from None

    def _sign(self, key: str, pickled: bytes | memoryview) -> bytes:
        raw_key = key.encode(errors="surrogatepass")
        signer = self._keyed.copy()
        # The length stops bytes from moving between the key and the pickle.
        signer.update(len(raw_key).to_bytes(8) + raw_key)
        signer.update(pickled)
        return signer.digest()
