"""The HTTP front: the only code that knows ASGI.

A request passes middleware.py, routing/ and sharing/, and then visit.py finds its page. A miss goes through
filling/, and every answer through sending/. What the RFCs say is in rules/.
"""

from .middleware import CacheMiddleware
from .rule import Rule

__all__ = ["CacheMiddleware", "Rule"]

CacheMiddleware.__module__ = Rule.__module__ = "asyncguard"
