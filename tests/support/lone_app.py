"""A page on `Cache()` with no Redis, for a server with several workers. Its one row is a file."""

import logging
import os
from pathlib import Path

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from asyncguard import Cache

ROW = Path(os.environ["ROW"])
logging.getLogger("asyncguard").addHandler(logging.FileHandler(ROW.with_name("log")))
cache = Cache(memory_ttl=0.2)


@cache.cached(ttl=3600)
def row():
    return ROW.read_text()


def answer(request):
    if request.method == "POST":
        row.invalidate()
    return JSONResponse({"pid": os.getpid(), "row": row()})


app = Starlette(routes=[Route("/", answer, methods=["GET", "POST"])], lifespan=cache.lifespan)
