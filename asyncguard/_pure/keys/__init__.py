"""Arguments to keys, tags and filter members.

A key is valid UTF-8 of at most 512 characters, with no brace, whitespace or control character.
It is the same in every process, under every hash seed and on every version of Python.
"""

from .batch import BatchKeyPlan
from .escaping import text_key
from .fields import escape
from .plan import KeyPlan
from .template import Template

__all__ = ["BatchKeyPlan", "KeyPlan", "Template", "escape", "text_key"]
