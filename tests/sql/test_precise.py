"""A write drops the values that it can change, and leaves the rest."""

import pytest
from sqlalchemy import Column, ForeignKey, Table, create_engine, func, select, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    joinedload,
    lazyload,
    mapped_column,
    relationship,
    selectinload,
    subqueryload,
)

from asyncguard import Cache
from asyncguard.sqlalchemy import install, watch


class Base(DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    last_seen: Mapped[int]


class Label(Base):
    __tablename__ = "labels"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


LINKS = Table(
    "links",
    Base.metadata,
    Column("post_id", ForeignKey("posts.id"), primary_key=True),
    Column("label_id", ForeignKey("labels.id"), primary_key=True),
)


class Post(Base):
    __tablename__ = "posts"
    id: Mapped[int] = mapped_column(primary_key=True)
    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"))
    editor_id: Mapped[int | None]  # with no foreign key
    title: Mapped[str]
    score: Mapped[int]
    user: Mapped[User] = relationship()
    labels: Mapped[list[Label]] = relationship(secondary=LINKS)


POSTS = range(1, 21)
LOADERS = pytest.mark.parametrize("loader", [joinedload, selectinload, subqueryload, lazyload])


class Site:
    def __init__(self, cache, engine):
        self.cache, self.engine = cache, engine
        watch(cache, engine)

    async def write(self, sql):
        async with self.engine.begin() as connection:
            await connection.execute(text(sql))

    async def run(self, query, argument):
        async with AsyncSession(self.engine) as session:
            return await session.run_sync(query, argument)

    async def caching(self, query, arguments=(None,)):
        """Gives a function that makes a write, checks each value, and tells which were loaded again."""
        loaded = []

        @self.cache.cached(key="value:{argument}", ttl=60)
        async def value(argument):
            loaded.append(argument)
            return await self.run(query, argument)

        async def reloads(sql):
            loaded.clear()
            await self.write(sql)
            for each in arguments:
                assert await value(each) == await self.run(query, each)
            return loaded

        assert await reloads("SELECT 1") == list(arguments)
        return reloads


def rows_of(sql):
    return lambda session, id: [list(row) for row in session.execute(text(sql), {"id": id})]


@pytest.fixture(params=["asyncpg", "aiosqlite"])
async def site(request, redis, tmp_path):
    """Post n has the user n and the label n. There are five more of those."""
    url = f"sqlite+aiosqlite:///{tmp_path}/app.db"
    if request.param != "aiosqlite":
        server = request.getfixturevalue("postgres")
        url = server.url(server.new_database(), request.param)
    async with (engine := create_async_engine(url)).begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
        for table in (User.__table__, Label.__table__):
            await connection.execute(
                table.insert(), [{"id": n, "name": "a", "last_seen": 0} for n in range(1, 26)]
            )
        await connection.execute(
            Post.__table__.insert(), [{"id": n, "user_id": n, "title": "a", "score": n} for n in POSTS]
        )
        await connection.execute(LINKS.insert(), [{"post_id": n, "label_id": n} for n in POSTS])
        await connection.run_sync(install)
    site = Site(Cache(redis.url, redis_timeout=10), engine)
    async with site.cache:
        yield site
    await engine.dispose()


@LOADERS
async def test_a_parent(site, loader):
    def author(session, id):
        return session.get(Post, id, options=[loader(Post.user)]).user.name

    reloads = await site.caching(author, [2, 3, 4])
    assert await reloads("UPDATE users SET name = 'b' WHERE id = 25") == []
    assert await reloads("UPDATE users SET name = 'b' WHERE id = 3") == [3]
    assert await reloads("UPDATE posts SET user_id = 25 WHERE id = 4") == [4]
    assert await reloads("UPDATE users SET name = 'c' WHERE id = 25") == [4]
    assert await reloads("UPDATE users SET name = name") == []


@LOADERS
async def test_a_many_to_many(site, loader):
    def labels(session, id):
        return sorted(each.name for each in session.get(Post, id, options=[loader(Post.labels)]).labels)

    reloads = await site.caching(labels, [2, 3, 4])
    assert await reloads("UPDATE labels SET name = 'b' WHERE id = 25") == []
    assert await reloads("UPDATE labels SET name = 'b' WHERE id = 3") == [3]
    assert await reloads("INSERT INTO links VALUES (4, 25)") == [4]
    assert await reloads("UPDATE labels SET name = 'c' WHERE id = 25") == [4]


@LOADERS
async def test_the_children_of_children(site, loader):
    def labels(session, id):
        query = select(Post).where(Post.user_id == id).options(loader(Post.labels))
        return {post.id: sorted(each.id for each in post.labels) for post in session.scalars(query).unique()}

    await site.write("DELETE FROM links WHERE post_id = 3")
    reloads = await site.caching(labels, [2, 3, 4])
    assert await reloads("INSERT INTO links VALUES (9, 1)") == []
    assert await reloads("INSERT INTO links VALUES (3, 1)") == [3]
    assert await reloads("UPDATE posts SET user_id = 2 WHERE id = 9") == [2]
    assert await reloads("INSERT INTO links VALUES (9, 2)") == [2]


async def test_an_earlier_result_that_lacks_some_parents_does_not_narrow_a_join(site):
    firsts = [
        "SELECT id FROM posts WHERE user_id = 1",
        "SELECT id FROM posts WHERE user_id = 2",
        "SELECT id FROM posts WHERE id = 1",
        "SELECT id FROM posts WHERE user_id = 1 AND score < 2",
        "SELECT id FROM posts WHERE user_id = 1 ORDER BY id LIMIT 1",
        "SELECT min(id) AS id FROM posts WHERE user_id = 1",
        "SELECT p.id FROM posts p JOIN users u ON u.id = p.id AND u.id < 2 WHERE user_id = 1",
    ]
    join = "SELECT label_id FROM posts p JOIN links l ON l.post_id = p.id WHERE p.user_id = 1 ORDER BY 1"
    await site.write("UPDATE posts SET user_id = 1 WHERE id = 5")
    reloads = await site.caching(
        lambda session, at: [rows_of(sql)(session, None) for sql in (firsts[at], join)], every := range(7)
    )
    assert await reloads("INSERT INTO links VALUES (9, 1)") == list(every[1:])
    assert await reloads("INSERT INTO links VALUES (5, 1)") == list(every)


async def test_a_key_that_dangles(site):
    await site.write("UPDATE posts SET editor_id = 100 + id")
    sql = "SELECT p.*, name FROM posts p LEFT JOIN users u ON u.id = editor_id WHERE p.id = :id"
    reloads = await site.caching(rows_of(sql), [1, 2])
    assert await reloads("INSERT INTO users VALUES (99, 'a', 0)") == []
    assert await reloads("INSERT INTO users VALUES (102, 'a', 0)") == [2]


async def test_a_comparison_with_null(site):
    reloads = await site.caching(rows_of("SELECT * FROM posts WHERE id = :id"))
    assert await reloads("UPDATE posts SET title = 'b'") == []


async def test_pages_of_a_sorted_list(site):
    def page(session, number):
        query = select(Post).order_by(Post.score.desc(), Post.id)
        total = session.scalar(select(func.count()).select_from(query.subquery()))
        query = query.options(joinedload(Post.user), joinedload(Post.labels)).limit(2).offset(2 * number)
        return [total, *([post.title, post.user.name] for post in session.scalars(query).unique())]

    reloads = await site.caching(page, pages := list(range(10)))
    assert await reloads("UPDATE posts SET title = 'b' WHERE id = 20") == [0]
    assert await reloads("UPDATE users SET name = 'b' WHERE id = 1") == [9]
    assert await reloads("INSERT INTO users VALUES (99, 'a', 0)") == []
    assert await reloads("UPDATE posts SET score = 99 WHERE id = 1") == pages
    assert await reloads("INSERT INTO posts VALUES (21, 1, NULL, 'c', 100)") == pages


async def test_a_list_goes_only_with_the_rows_of_its_pinned_value(site):
    await site.write("UPDATE posts SET user_id = 1 + id % 2")
    sql = "SELECT id, title FROM posts WHERE user_id = :id ORDER BY score, id LIMIT 2"
    reloads = await site.caching(rows_of(sql), [1, 2, 3])
    assert await reloads("UPDATE posts SET title = 'b' WHERE id = 20") == []
    assert await reloads("UPDATE posts SET score = 0 WHERE id = 20") == [1]
    assert await reloads("INSERT INTO posts VALUES (21, 3, NULL, 'c', 100)") == [3]
    assert await reloads("UPDATE posts SET user_id = 2 WHERE id = 20") == [1, 2]


async def test_distinct_compares_only_the_key_of_a_table_that_has_it_there(site):
    sql = "SELECT count(*) FROM (SELECT DISTINCT {} FROM posts JOIN links ON post_id = id) AS found"
    reloads = await site.caching(
        lambda session, columns: session.scalar(text(sql.format(columns))), ["posts.*", "title"]
    )
    assert await reloads("UPDATE posts SET title = 'b' WHERE id = 1") == ["title"]


async def test_a_batch(site):
    loaded = []

    @site.cache.cached_many(key="name:{id}", ttl=60)
    async def names(ids):
        loaded.extend(ids)
        async with AsyncSession(site.engine) as session:
            users = await session.scalars(select(User).where(User.id.in_(ids)))
            return {user.id: user.name for user in users}

    await names(ids := list(range(1, 16)))
    await site.write("UPDATE users SET name = 'b' WHERE id = 25")
    assert (await names(ids), loaded) == (dict.fromkeys(ids, "a"), ids)
    await site.write("UPDATE users SET name = 'b' WHERE id = 1")
    assert (await names(ids))[1] == "b"


@pytest.mark.parametrize("count", [900, 1100, 11_000])
async def test_a_large_result_is_whole_and_falls_back_to_its_table(site, count):
    numbers = f"WITH RECURSIVE n (id) AS (SELECT 26 UNION SELECT id + 1 FROM n WHERE id <= {count})"
    await site.write(f"INSERT INTO labels {numbers} SELECT id, 'a' FROM n")
    reloads = await site.caching(rows_of("SELECT id, name FROM labels WHERE id <= :id ORDER BY id"), [count])
    assert await reloads(f"UPDATE labels SET name = 'b' WHERE id = {count + 1}") == [count] * (count > 1000)
    assert await reloads(f"UPDATE labels SET name = 'b' WHERE id = {count}") == [count]


async def test_a_streamed_result_depends_on_its_table(site):
    def titles(session, _):
        query = select(Post).order_by(Post.id).limit(3).execution_options(yield_per=2)
        return [post.title for post in session.scalars(query)]

    reloads = await site.caching(titles)
    assert await reloads("UPDATE posts SET title = 'b' WHERE id = 2") == [None]


@pytest.mark.parametrize(
    "fetch",
    [
        lambda result: [result.fetchone(), *result.fetchmany(3), *result.fetchmany(30), *result],
        lambda result: [*result.cursor.fetchmany(), *result.cursor.fetchall()],
    ],
)
async def test_the_rows_that_we_have_seen_are_still_there(site, fetch):
    def ids(session, _):
        return [row[0] for row in fetch(session.execute(text("SELECT id, title FROM posts ORDER BY id")))]

    reloads = await site.caching(ids)
    assert await reloads("UPDATE posts SET score = 0 WHERE id = 99") == []


async def test_a_value_that_is_made_of_an_error(site):
    def titles(session, _):
        try:
            return rows_of("SELECT id, title FROM posts WHERE abs(-9223372036854775807 - score) > 0")(
                session, _
            )
        except DBAPIError:
            return "failed"

    reloads = await site.caching(titles)
    assert await reloads("UPDATE posts SET score = 0") == [None]


async def test_an_ignored_column(site):
    watch(site.cache, site.engine, ignore=[User.last_seen])
    reloads = await site.caching(lambda session, id: session.get(User, id).name, [1, 2])
    assert await reloads("UPDATE users SET last_seen = 1") == []
    assert await reloads("UPDATE users SET last_seen = 2, name = 'b' WHERE id = 2") == [2]


@pytest.mark.parametrize(
    ("ignore", "error"),
    [("last_seen", "not 'last_seen'"), ([Post.user], "takes columns"), (User.id, "primary key")],
)
def test_what_cannot_be_ignored(ignore, error):
    with pytest.raises((TypeError, ValueError), match=error):
        watch(Cache(), create_engine("sqlite://"), ignore=ignore)


async def test_a_coarse_query_is_counted_once_for_each_load_and_without_its_values(site):
    query = rows_of("SELECT count(*) FROM posts WHERE title <> 'secret' AND score > 1234")
    await site.caching(lambda session, id: query(session, id) + query(session, id))
    (stats,) = site.cache.stats().loaders.values()
    ((remark, count),) = stats.coarse.items()
    assert count == 1
    assert "posts: any insert or delete, or change of score, title, drops it" in remark
    assert remark.endswith("SELECT count(*) FROM posts WHERE title <> ? AND score > ?")
