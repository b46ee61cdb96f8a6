"""What the loaders and pages return. Each value depends on its id, so a mixed-up answer shows."""

import random
import re
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pydoc_data.topics import topics

import pydantic


def small_dict(user_id):
    return {
        "id": user_id,
        "name": f"User {user_id}",
        "email": f"user{user_id}@example.com",
        "active": True,
        "score": user_id / 4,
    }


def rows(user_id, count=200):
    return [small_dict(user_id + offset) for offset in range(count)]


@cache
def _words():
    """English, with each word as frequent as in Python's own manual."""
    return re.findall(r"[a-z]{2,}", " ".join(topics.values()))


def products(user_id, count):
    """As an API gives them. Only the names of the fields repeat: ids, times and text are drawn at random."""
    chance = random.Random(user_id)
    return [
        {
            "id": chance.randrange(10**7),
            "uuid": str(uuid.UUID(int=chance.getrandbits(128), version=4)),
            "title": " ".join(chance.choices(_words(), k=4)).title(),
            "description": " ".join(chance.choices(_words(), k=17)),
            "price": chance.randrange(10**5) / 100,
            "currency": chance.choice(["EUR", "USD", "GBP"]),
            "in_stock": chance.random() < 0.8,
            "tags": chance.choices(_words(), k=2),
            "updated_at": datetime.fromtimestamp(1.7e9 + chance.randrange(10**8), UTC).isoformat(),
        }
        for _ in range(count)
    ]


def megabyte(user_id):
    """Random digits, which compress to half their size and are slow to inflate."""
    return {"id": user_id, "text": random.Random(user_id).randbytes(500_000).hex()}


@dataclass
class UserRecord:
    id: int
    name: str
    email: str
    active: bool
    score: float


class UserModel(pydantic.BaseModel):
    id: int
    name: str
    email: str
    active: bool
    score: float


def record(user_id):
    return UserRecord(**small_dict(user_id))


def model(user_id):
    return UserModel(**small_dict(user_id))
