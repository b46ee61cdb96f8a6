"""Each write is a function of a session and a source of chance. The caller commits."""

from sqlalchemy import delete, insert, text, update
from sqlalchemy.dialects import postgresql, sqlite

from .forum import IDS, Base, Label, Post, Team, User, row_of

_MANY = range(100, 400)  # more rows than a trigger lists
_STATEMENTS = [
    "UPDATE users SET score = {score} WHERE name = 'u{id}'",
    "UPDATE users SET name = 'gone' || id WHERE id = {id}",
    "UPDATE users SET name = 'u' || id",
    "UPDATE posts SET user_id = (SELECT max(id) FROM users WHERE id <= {other}) WHERE id = {id}",
    "UPDATE users SET team_id = (SELECT max(id) FROM teams WHERE id <= {other}) WHERE id = {id}",
    "UPDATE posts SET score = users.score FROM users WHERE users.id = posts.user_id AND users.id = {id}",
    "UPDATE users SET id = {other} WHERE id = {id} AND NOT EXISTS (SELECT 1 FROM users WHERE id = {other})",
    "DELETE FROM users WHERE id = {id}",
    "DELETE FROM teams WHERE id = {id}",
    "DELETE FROM labels WHERE id = {id}",
    'UPDATE "Odd Tokens" SET score = {score}',
]
_ONLY_ON = {
    "postgresql": [
        "SELECT promote({id})",
        "WITH moved AS (UPDATE posts SET score = {score} WHERE id = {id} RETURNING user_id)"
        " UPDATE users SET score = {score} WHERE id IN (SELECT user_id FROM moved)",
        "MERGE INTO labels USING (SELECT {id} AS id) s ON labels.id = s.id"
        " WHEN MATCHED THEN UPDATE SET score = {score} WHEN NOT MATCHED THEN INSERT VALUES (s.id, {score})",
        "UPDATE first_user SET score = {score}",
        "TRUNCATE post_labels",
    ],
    "sqlite": ["REPLACE INTO users VALUES ({id}, 'u{other}', NULL, {score})", "DELETE FROM post_labels"],
}


def statement(dialect, random):
    sql = random.choice(_STATEMENTS + _ONLY_ON[dialect])
    return sql.format(id=random.choice(IDS), other=random.choice(IDS), score=random.randrange(6))


def by_text(session, random):
    session.execute(text(statement(session.bind.dialect.name, random)))


def by_object(session, random):
    if found := session.get(random.choice([User, Post, Team, Label]), random.choice(IDS)):
        found.score = random.randrange(6)


def by_relationship(session, random):
    if (post := session.get(Post, random.choice(IDS))) and (label := session.get(Label, random.choice(IDS))):
        (post.labels.remove if label in post.labels else post.labels.append)(label)


def delete_object(session, random):
    if found := session.get(random.choice([User, Post]), random.choice(IDS)):
        session.delete(found)


def upsert(session, random):
    """Into each table, which also brings back what the others delete."""
    dialect = {"postgresql": postgresql, "sqlite": sqlite}[session.bind.dialect.name]
    id = random.choice(IDS)
    for table in Base.metadata.sorted_tables:
        row = {name: id if name.endswith("_id") else it for name, it in row_of(table, id, random).items()}
        adding = dialect.insert(table).values(row)
        session.execute(adding.on_conflict_do_update(index_elements=table.primary_key.columns, set_=row))


def many_statements(session, random):
    rows = [{"which": id, "score": random.randrange(6)} for id in random.sample(IDS, 3)]
    session.execute(text("UPDATE posts SET score = :score WHERE id = :which"), rows)


def in_bulk(session, random):
    session.execute(insert(Post).values([{"id": id, "score": 0} for id in _MANY]))
    session.execute(update(Post).values(score=(Post.score + random.randint(1, 5)) % 6))
    session.execute(delete(Post).where(Post.id >= _MANY[0]))


def with_savepoints(session, random):
    for is_kept in random.sample([True, False, False], 2):
        savepoint = session.begin_nested()
        by_text(session, random)
        savepoint.commit() if is_kept else savepoint.rollback()


def rolled_back(session, random):
    by_text(session, random)
    session.rollback()


WEIGHTS = {
    by_text: 6,
    by_object: 3,
    by_relationship: 1,
    delete_object: 1,
    upsert: 6,
    many_statements: 1,
    in_bulk: 1,
    with_savepoints: 2,
    rolled_back: 1,
}
