"""Reads a request's input, or answers 422."""

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from .models import Details

MOST_IDS = 1000


async def read_details(request: Request) -> Details:
    try:
        return msgspec.json.decode(await request.body(), type=Details)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise HTTPException(422, str(error)) from None


def read_ids(request: Request) -> list[int]:
    try:
        # Text past the limit stays in the last piece, which then is no number.
        return [int(id) for id in request.query_params.get("ids", "").split(",", MOST_IDS - 1)]
    except ValueError:
        raise HTTPException(422, f"ids takes up to {MOST_IDS} numbers, as in ?ids=1,2,3") from None
