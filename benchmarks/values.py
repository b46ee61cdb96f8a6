"""What the loaders and pages return. Each value depends on its id, so a mixed-up answer shows."""

import random
from dataclasses import dataclass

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


def megabyte(user_id):
    """Random, so that its size is the same to a library that compresses."""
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
