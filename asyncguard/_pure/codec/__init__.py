"""Values to bytes and back, so that a hit equals a miss in value and in type."""

from .contract import Codec, Undecodable, Unencodable
from .copying import copier
from .learning import allows_none, learn_return_type
from .payload import BUILT_IN
from .signed_pickle import SignedPickle
from .sizing import footprint

__all__ = [
    "BUILT_IN",
    "Codec",
    "SignedPickle",
    "Undecodable",
    "Unencodable",
    "allows_none",
    "copier",
    "footprint",
    "learn_return_type",
]
