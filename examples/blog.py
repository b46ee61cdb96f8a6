"""FastAPI with SQLAlchemy: cached routes that take a session, and no invalidation to write.

uvicorn examples.blog:app    # needs no server; with several workers, set REDIS_URL
"""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Path, Query
from pydantic import BaseModel
from sqlalchemy import create_engine, select
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from asyncguard import Cache
from asyncguard.sqlalchemy import watch

PAGE_SIZE = 10
DATABASE = os.environ.get("BLOG_DATABASE", "blog.db")

# An app needs only one of these. Both are here to show sync and async routes on one cache.
sync_engine = create_engine(f"sqlite:///{DATABASE}")
async_engine = create_async_engine(f"sqlite+aiosqlite:///{DATABASE}")

cache = Cache(os.environ["REDIS_URL"], namespace="blog") if "REDIS_URL" in os.environ else Cache()

# On PostgreSQL, a migration calls `install` first.
watch(cache, async_engine)
database = watch(cache, sync_engine)


class Base(DeclarativeBase):
    pass


class PostRow(Base):
    __tablename__ = "posts"
    id: Mapped[int] = mapped_column(primary_key=True)
    author: Mapped[str] = mapped_column(index=True)
    title: Mapped[str]


# An id that no post has is refused with no query. A new one is added, whichever engine inserts it.
post_ids = cache.bloom("posts", capacity=100_000, source=database.ids(PostRow.id))


class Draft(BaseModel):
    author: str
    title: str


class Post(Draft, from_attributes=True):
    """What is cached. An ORM row belongs to its session, so it cannot be."""

    id: int


def sync_session() -> Iterator[Session]:
    with Session(sync_engine, expire_on_commit=False) as session:
        yield session


async def async_session() -> AsyncIterator[AsyncSession]:
    async with AsyncSession(async_engine, expire_on_commit=False) as session:
        yield session


SyncDb = Annotated[Session, Depends(sync_session)]
AsyncDb = Annotated[AsyncSession, Depends(async_session)]
PostId = Annotated[int, Path(ge=1, lt=2**63)]
Page = Annotated[int, Query(ge=1, le=10_000)]


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    Base.metadata.create_all(sync_engine)
    async with cache:
        yield
    await async_engine.dispose()
    sync_engine.dispose()


app = FastAPI(lifespan=lifespan)


@app.get("/posts/{post_id}")
@cache.cached(key="post:{post_id}", ttl=600, ignore=["db"], bloom=post_ids, not_found=HTTPException(404))
async def read_post(post_id: PostId, db: AsyncDb) -> Post:
    if (row := await db.get(PostRow, post_id)) is None:
        raise HTTPException(404)
    return Post.model_validate(row)


# `author` has an index, so a write drops only the pages of the post's author.
@app.get("/posts")
@cache.cached(key="posts:{author}:{page}", ttl=600, ignore=["db"])
def list_posts(author: str, db: SyncDb, page: Page = 1) -> list[Post]:
    newest_first = select(PostRow).where(PostRow.author == author).order_by(PostRow.id.desc())
    rows = db.scalars(newest_first.offset((page - 1) * PAGE_SIZE).limit(PAGE_SIZE))
    return [Post.model_validate(row) for row in rows]


@app.post("/posts", status_code=201)
async def create_post(draft: Draft, db: AsyncDb) -> Post:
    db.add(row := PostRow(**draft.model_dump()))
    await db.commit()
    return Post.model_validate(row)


@app.delete("/posts/{post_id}", status_code=204)
def delete_post(post_id: PostId, db: SyncDb) -> None:
    if (row := db.get(PostRow, post_id)) is None:
        raise HTTPException(404)
    db.delete(row)
    db.commit()
