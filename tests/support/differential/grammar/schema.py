"""The tables, with every kind of key and link. They have so few values that most writes matter to a read."""

from uuid import UUID

from sqlalchemy import Column, Computed, ForeignKey, Integer, String, Table, Text, Uuid
from sqlalchemy.orm import DeclarativeBase, relationship

from asyncguard.sqlalchemy import install

# SQLite compares "01" with a number as 1, and "A" with "a" as the left column's collation says.
VALUES = {
    "number": [1, 2, 3, 4, 5, 6],
    "text": ["a", "b", "c", "A", "01", "2"],
    "uuid": [UUID(int=number * 11).hex for number in range(1, 7)],
}
_CASELESS = Text().with_variant(Text(collation="NOCASE"), "sqlite")


def _link(target, ondelete, **options):
    return Column(ForeignKey(target, ondelete=ondelete, onupdate="CASCADE"), **options)


class Base(DeclarativeBase):
    score = Column(Integer)
    place = Column(Integer, nullable=False)
    title = Column(Text)


class Country(Base):
    __tablename__ = "countries"
    code = Column(String(9), primary_key=True, nullable=True)  # which only SQLite allows
    users = relationship("User", back_populates="country")


class Team(Base):
    __tablename__ = "teams"
    id = Column(Integer, primary_key=True, autoincrement=False)
    slug = Column(String(9), unique=True)
    users = relationship("User", back_populates="team")


class User(Base):
    __tablename__ = "users"
    id = Column(Integer, primary_key=True, autoincrement=False)
    team_id = _link("teams.id", "SET NULL")
    boss_id = _link("users.id", "SET NULL")
    country_code = Column(_CASELESS, ForeignKey("countries.code", ondelete="SET NULL", onupdate="CASCADE"))
    total = Column(Integer, Computed("place + 1", persisted=True))
    team = relationship(Team, back_populates="users")
    boss = relationship("User", remote_side=id)
    country = relationship(Country, back_populates="users")
    profile = relationship("Profile", uselist=False, viewonly=True)
    posts = relationship("Post", back_populates="user")


class Profile(Base):
    __tablename__ = "profiles"
    id = _link("users.id", "CASCADE", primary_key=True)
    user = relationship(User, viewonly=True)


class Label(Base):
    __tablename__ = "labels"
    id = Column(Uuid(as_uuid=False), primary_key=True)
    team_slug = _link("teams.slug", "SET NULL")
    team = relationship(Team)
    posts = relationship("Post", secondary="post_labels", viewonly=True)


class Post(Base):
    __tablename__ = "posts"
    id = Column(Integer, primary_key=True, autoincrement=False)
    user_id = _link("users.id", "CASCADE", nullable=False)
    editor_id = Column(Integer, index=True)  # no foreign key, so it may lead nowhere
    user = relationship(User, back_populates="posts")
    editor = relationship(User, primaryjoin="foreign(Post.editor_id) == User.id", viewonly=True)
    labels = relationship(Label, secondary="post_labels", viewonly=True)
    links = relationship("PostLabel", viewonly=True)


class PostLabel(Base):
    __tablename__ = "post_labels"
    post_id = _link("posts.id", "CASCADE", primary_key=True)
    label_id = _link("labels.id", "CASCADE", primary_key=True)
    post = relationship(Post, viewonly=True)
    label = relationship(Label, viewonly=True)


# With no key and no index.
Table("visits", Base.metadata, Column("user_id", Integer), Column("score", Integer), Column("title", Text))

TABLES = Base.metadata.tables
MODELS = {mapper.local_table.name: mapper.class_ for mapper in Base.registry.mappers}
# Each is a child's column and its parent's.
LINKS = sorted(
    [
        *(
            ((name, key.parent.name), (key.column.table.name, key.column.name))
            for name, table in TABLES.items()
            for key in table.foreign_keys
        ),
        (("posts", "editor_id"), ("users", "id")),
        (("visits", "user_id"), ("users", "id")),
    ]
)
# The tables that one round reads and writes.
GROUPS = [
    ("users",),
    ("posts", "users"),
    ("teams", "users"),
    ("countries", "users"),
    ("profiles", "users"),
    ("visits", "users"),
    ("labels", "teams"),
    ("posts", "users", "teams"),
    ("posts", "post_labels", "labels"),
    ("posts", "post_labels", "labels", "teams"),
]


def kind_of(column):
    return {Integer: "number", Uuid: "uuid"}.get(type(column.type), "text")


def create(connection, *, has_foreign_keys):
    """Without them, SQLite still declares its foreign keys, as it does for whoever forgets the pragma."""
    Base.metadata.create_all(connection)
    for name in TABLES:
        connection.exec_driver_sql(f"CREATE VIEW good_{name} AS SELECT * FROM {name} WHERE score > 1")
    if connection.dialect.name == "postgresql":  # It takes tables that were never analysed for large ones.
        connection.exec_driver_sql(f"ALTER DATABASE {connection.engine.url.database} SET jit = off")
    if connection.dialect.name == "postgresql" and not has_foreign_keys:
        found = "SELECT conrelid::regclass::text, conname FROM pg_constraint WHERE contype = 'f'"
        for table, name in connection.exec_driver_sql(found).all():
            connection.exec_driver_sql(f"ALTER TABLE {table} DROP CONSTRAINT {name}")
    install(connection)
