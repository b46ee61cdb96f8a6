"""Values to bytes and back, so that a hit equals a miss in value and in type."""

from asyncguard._codec.contract import Codec, Undecodable, Unencodable
from asyncguard._codec.copying import copier
from asyncguard._codec.learning import allows_none, learn_return_type
from asyncguard._codec.payload import BUILT_IN, encode_flat_rows
from asyncguard._codec.signed_pickle import SignedPickle
from asyncguard._codec.sizing import footprint

__all__ = [
    "BUILT_IN",
    "Codec",
    "SignedPickle",
    "Undecodable",
    "Unencodable",
    "allows_none",
    "copier",
    "encode_flat_rows",
    "footprint",
    "learn_return_type",
]
