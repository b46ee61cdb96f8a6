"""The tables. They have so few ids that most writes matter to some read."""

# ruff: noqa: E501

from uuid import UUID

from sqlalchemy import Column, ForeignKey, String, Table, func, insert, select
from sqlalchemy.orm import DeclarativeBase, Mapped, column_property, mapped_column, relationship

from asyncguard.sqlalchemy import install

IDS = range(1, 6)


class Base(DeclarativeBase):
    pass


class Team(Base):
    __tablename__ = "teams"
    id: Mapped[int] = mapped_column(primary_key=True)
    score: Mapped[int]
    users: Mapped[list["User"]] = relationship(back_populates="team")


class Label(Base):
    __tablename__ = "labels"
    id: Mapped[int] = mapped_column(primary_key=True)
    score: Mapped[int]


POST_LABELS = Table(
    "post_labels",
    Base.metadata,
    Column("post_id", ForeignKey("posts.id", ondelete="CASCADE", onupdate="CASCADE"), primary_key=True),
    Column("label_id", ForeignKey("labels.id", ondelete="CASCADE", onupdate="CASCADE"), primary_key=True),
)


class Post(Base):
    __tablename__ = "posts"
    id: Mapped[int] = mapped_column(primary_key=True)
    user_id: Mapped[int | None] = mapped_column(
        ForeignKey("users.id", ondelete="CASCADE", onupdate="CASCADE")
    )
    score: Mapped[int]
    user: Mapped["User"] = relationship(back_populates="posts")
    labels: Mapped[list[Label]] = relationship(secondary=POST_LABELS)


class User(Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(String(20), unique=True)
    team_id: Mapped[int | None] = mapped_column(
        ForeignKey("teams.id", ondelete="SET NULL", onupdate="CASCADE")
    )
    score: Mapped[int]
    team: Mapped[Team] = relationship(back_populates="users")
    posts: Mapped[list[Post]] = relationship(back_populates="user", passive_deletes="all")


User.post_count = column_property(
    select(func.count(Post.id)).where(Post.user_id == User.id).correlate_except(Post).scalar_subquery(),
    deferred=True,
)


class Token(Base):
    __tablename__ = "Odd Tokens"
    id: Mapped[UUID] = mapped_column("Id", primary_key=True)
    score: Mapped[int]


_VIEWS = [
    "CREATE VIEW authors AS SELECT u.id, sum(p.score) AS score FROM users u JOIN posts p ON p.user_id = u.id GROUP BY u.id",
    "CREATE VIEW ranks AS SELECT a.id, a.score + (SELECT count(*) FROM teams) AS score FROM authors a",
    "CREATE VIEW first_user AS SELECT id, score FROM users WHERE id = 1",
]
_FUNCTIONS = [
    "CREATE FUNCTION total(int) RETURNS bigint LANGUAGE sql AS 'SELECT sum(score) FROM posts WHERE user_id = $1'",
    """CREATE FUNCTION teams_over(n int) RETURNS SETOF teams LANGUAGE plpgsql
       AS 'BEGIN RETURN QUERY SELECT * FROM teams WHERE score > n; END'""",
    "CREATE FUNCTION fame(users) RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM posts WHERE user_id = $1.id'",
    "CREATE FUNCTION promote(int) RETURNS void LANGUAGE sql AS 'UPDATE users SET score = score + 1 WHERE id = $1'",
]


def row_of(table, id, random):
    """With random references, which may lead nowhere."""
    other, score = random.choice(IDS), random.randrange(6)
    return {
        "teams": {"id": id, "score": score},
        "labels": {"id": id, "score": score},
        "users": {"id": id, "name": f"u{id}", "team_id": other if score else None, "score": score},
        "posts": {"id": id, "user_id": other if score else None, "score": score},
        "post_labels": {"post_id": id, "label_id": other},
        "Odd Tokens": {"Id": UUID(int=id), "score": score},
    }[table.name]


def create(connection, random, more=()):
    Base.metadata.create_all(connection)
    for sql in [*_VIEWS, *(_FUNCTIONS if connection.dialect.name == "postgresql" else ()), *more]:
        connection.exec_driver_sql(sql)
    for table in Base.metadata.sorted_tables:
        connection.execute(insert(table), [row_of(table, id, random) for id in IDS])
    install(connection)
