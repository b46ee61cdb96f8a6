"""What the shop takes and gives, and its JSON form."""

from typing import Annotated

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

Text = Annotated[str, msgspec.Meta(min_length=1, max_length=100)]
Amount = Annotated[int, msgspec.Meta(ge=0, le=10**9)]


class Details(msgspec.Struct):
    name: Text
    category: Text
    cents: Amount
    stock: Amount


class Product(Details):
    id: int


class Offer(msgspec.Struct):
    """A product as a listing shows it. It has no stock, so a change of stock outdates no listing."""

    id: int
    name: str
    cents: int


def json_or_404(value: object, status: int = 200) -> Response:
    if value is None:
        raise HTTPException(404)
    return Response(msgspec.json.encode(value), status, media_type="application/json")
