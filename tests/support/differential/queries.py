"""Each query is a function of a session and an id. It is listed under the tables that it reads whole.

Any other table must be read by row tags. "*" stands for any write.
"""

# ruff: noqa: E501
from typing import NamedTuple
from uuid import UUID

from sqlalchemy import bindparam, exists, func, inspect, or_, select, text, tuple_, union
from sqlalchemy.orm import aliased, joinedload, selectinload, subqueryload, undefer

from .forum import Post, Team, Token, User


class Query(NamedTuple):
    name: str
    run: object
    whole: frozenset
    dialect: str | None


def shown(value):
    """With all that is loaded of each object, and in one order."""
    if hasattr(value, "__mapper__"):
        return repr(
            [(name, shown(each)) for name, each in sorted(inspect(value).dict.items()) if name[0] != "_"]
        )
    return repr(sorted(map(shown, value))) if isinstance(value, list) else repr(value)


def _get(model, *options):
    return lambda session, id: session.get(model, id, options=options)


def _lazy(model, name):
    return lambda session, id: getattr(session.get(model, id), name, None)


def _objects(build):
    return lambda session, id: list(session.scalars(build(id)).unique())


def _rows(build):
    return lambda session, id: list(session.execute(build(id)))


def from_text(sql):
    statement = text(sql)
    if ":ids" in sql:
        statement = statement.bindparams(bindparam("ids", expanding=True))

    def run(session, id):
        values = {"id": id, "next": id + 1, "name": f"u{id}", "ids": [id, id + 1], "array": [id, id + 1]}
        return list(session.execute(statement, values))

    return run


def _chain(id):
    chain = select(User.id, User.team_id).where(User.id == id).cte(recursive=True)
    return select(chain.union(select(User.id, User.team_id).join(chain, User.id == chain.c.team_id)))


def _mates(id):
    mate = aliased(User)
    return select(mate.name).join(User, User.team_id == mate.team_id).where(User.id == id)


_BUILT = {
    "": {
        "get": _get(User),
        "get by uuid": lambda session, id: session.get(Token, UUID(int=id)),
        "by unique": _objects(lambda id: select(User).filter_by(name=f"u{id}")),
        "by foreign key": _objects(lambda id: select(Post).filter_by(user_id=id).order_by(Post.id).limit(2)),
        "by ids": _objects(lambda id: select(User).where(User.id.in_(range(1, id + 1)))),
        "count by key": _rows(lambda id: select(func.count()).select_from(Post).filter_by(user_id=id)),
        "exists": _rows(lambda id: select(exists().where(Post.user_id == id))),
        "lazy children": _lazy(User, "posts"),
        "lazy parent": _lazy(Post, "user"),
        "selectin children": _get(User, selectinload(User.posts)),
        "selectin parent": _get(Post, selectinload(Post.user)),
        "joined children": _get(User, joinedload(User.posts)),
        "joined with a limit": _objects(
            lambda id: select(User).filter_by(id=id).options(joinedload(User.posts)).limit(1)
        ),
        "subquery children": _get(User, subqueryload(User.posts)),
        "column property": _get(User, undefer(User.post_count)),
        "join from the child": _rows(
            lambda id: select(User.name, Post.id).join(Post).where(Post.user_id == id)
        ),
        "union": _rows(
            lambda id: union(select(User.score).filter_by(id=id), select(Team.score).filter_by(id=id))
        ),
    },
    "labels": {
        "lazy many to many": _lazy(Post, "labels"),
        "selectin many to many": _get(Post, selectinload(Post.labels)),
        "joined many to many": _get(Post, joinedload(Post.labels)),
    },
    "posts": {"two levels": _get(Team, joinedload(Team.users).joinedload(User.posts))},
    "users": {
        "joined parent": _get(Post, joinedload(Post.user)),
        "or": _rows(lambda id: select(User.name).where(or_(User.id == id, User.score == id))),
        "not in": _rows(lambda id: select(User.name).where(User.id.not_in([id, 2]))),
        "empty in": _rows(lambda id: select(User.name).where(User.id.in_([]) | (User.score == id))),
        "tuples": _rows(
            lambda id: select(User.name).where(tuple_(User.id, User.score).in_([(id, 1), (2, id)]))
        ),
        "self join": _rows(_mates),
        "recursive": _rows(_chain),
    },
    "posts users": {"any": _rows(lambda id: select(User.name).where(User.posts.any(Post.score == id)))},
}

_ON_BOTH = """
[]
SELECT * FROM users WHERE :id = id AND (score > 0 AND name LIKE 'u%')
SELECT score % 2, '?', '$1', ':-)' FROM users /* ? it's */ WHERE score <> :next AND id = :id -- $2
SELECT * FROM USERS AS Posts WHERE POSTS.ID IN :ids
SELECT * FROM "users" "U" WHERE "U"."id" IN (1, :id, '3')
SELECT * FROM users WHERE name = 'u2';
SELECT * FROM users WHERE score IN :ids AND id = :next
SELECT id AS posts, 'teams' FROM users WHERE id = :id
SELECT id, sum(score) OVER (ORDER BY id) FROM posts WHERE user_id = :id
SELECT * FROM users u LEFT JOIN posts p ON p.user_id = u.id WHERE u.id = :id AND p.id IS NULL
SELECT * FROM users u, posts p WHERE p.user_id = u.id AND u.id = :id
SELECT * FROM users u WHERE u.id = :id AND NOT EXISTS (SELECT 1 FROM posts p WHERE p.user_id = u.id)
WITH mine AS (SELECT * FROM posts WHERE user_id = :id) SELECT * FROM mine
WITH users AS (SELECT * FROM posts WHERE user_id = :id) SELECT * FROM users WHERE id = 1
SELECT * FROM first_user
[users]
SELECT * FROM users WHERE id = :id OR id = :next
SELECT * FROM users WHERE NOT id = :id
SELECT * FROM users WHERE NOT (id = :id AND score = 1)
SELECT * FROM users WHERE id NOT IN :ids
SELECT * FROM users WHERE id BETWEEN :id AND :next
SELECT * FROM users WHERE id = :id IS NOT TRUE
SELECT * FROM users WHERE (id = :id) = false
SELECT * FROM users WHERE id IN (1, score)
SELECT * FROM users WHERE id = :id + 1
SELECT * FROM users WHERE id = 2.0
SELECT * FROM users WHERE team_id IS NULL
SELECT * FROM users WHERE upper(name) = 'U1'
SELECT * FROM users WHERE CASE WHEN id = :id THEN false ELSE true END
SELECT count(*) FILTER (WHERE id = :id), count(*) FROM users
SELECT * FROM (SELECT id, rank() OVER (ORDER BY score) AS place FROM users) ranked WHERE id = :id
SELECT * FROM (SELECT score AS id FROM users) users WHERE users.id = :id
SELECT * FROM users WHERE id = :id AND score < (SELECT avg(score) FROM users)
SELECT * FROM users WHERE id IN (SELECT user_id FROM posts WHERE id = :id)
SELECT * FROM users u LEFT JOIN posts p ON u.id = :id AND p.id = 1
SELECT (SELECT count(*) FROM users WHERE users.id = posts.score) FROM posts WHERE id = :id
SELECT (SELECT count(*) FROM users WHERE user_id = :id) FROM posts WHERE id = :id
SELECT (SELECT count(*) FROM users u, (SELECT 1) one WHERE u.id = p.score) FROM posts p WHERE p.id = :id
SELECT (SELECT count(*) FROM users u, (SELECT 2 AS id) p WHERE u.id = p.id) FROM posts p WHERE p.id = :id
SELECT * FROM (SELECT id AS a, score AS b FROM posts WHERE id = :id) p JOIN users u ON u.id = p.b
SELECT * FROM users WHERE id = 1 UNION ALL SELECT * FROM users EXCEPT SELECT * FROM users WHERE id = 2
SELECT * FROM (WITH users AS (SELECT 1 AS one) SELECT * FROM users) a, users
[posts users]
SELECT * FROM users u RIGHT JOIN posts p ON p.id = :id AND p.user_id = u.id
SELECT * FROM users u FULL JOIN posts p ON p.user_id = u.id AND p.id = :id AND u.id = :id
SELECT * FROM users NATURAL JOIN posts
SELECT * FROM users JOIN posts USING (id)
SELECT * FROM (users CROSS JOIN posts)
SELECT * FROM authors WHERE id = :id
[posts teams users]
SELECT * FROM ranks WHERE id = :id
SELECT id FROM users ORDER BY (SELECT max(score) FROM posts) * score, id LIMIT (SELECT count(*) FROM teams)
[Odd%20Tokens]
SELECT score FROM "Odd Tokens"
"""
_ON_POSTGRES = r"""
[]
SELECT * FROM users WHERE id = ANY(:array)
SELECT * FROM users WHERE id = ANY(CAST(:array AS int[]))
SELECT * FROM public.users WHERE public.users.id = CAST(:id AS bigint)
SELECT * FROM users WHERE name = CAST('u1 and more' AS varchar(2))
SELECT * FROM ONLY users WHERE id = :id FOR SHARE
SELECT $$it's$$, id AS a$1 FROM users WHERE id = 1
SELECT * FROM users, generate_series(1, 2), unnest(ARRAY[1, 2]) WHERE users.id = :id
SELECT score FROM "Odd Tokens" WHERE "Id" = '00000000000000000000000000000001'
[users]
SELECT * FROM users WHERE id <> ALL(:array)
SELECT * FROM users WHERE id = CAST(1.6 AS int)
SELECT * FROM users WHERE name = CAST('u1  ' AS char(4))
SELECT * FROM users WHERE name = E'\x751'
SELECT * FROM users AS u (a, b, c, id) WHERE u.id = :id
WITH users AS (SELECT score AS id FROM users) SELECT * FROM users WHERE id = :id
WITH a AS (SELECT * FROM users), users AS (SELECT 1) SELECT * FROM a
WITH users AS (SELECT 1) SELECT * FROM public.users
SELECT * FROM (SELECT id, score FROM posts WHERE id = :id) p (score, id) JOIN users u ON u.id = p.id
SELECT (SELECT count(*) FROM posts p, labels l JOIN users u ON u.id = p.id AND l.id = 1 WHERE p.id = 1 AND l.id = 1) FROM teams p WHERE p.id = 2
SELECT (SELECT count(*) FROM users u, unnest(ARRAY[3]) WHERE u.id = unnest.unnest) FROM (SELECT id AS unnest FROM posts WHERE id = :id) unnest
SELECT (SELECT count(*) FROM users, (SELECT 1) a JOIN (SELECT 1) b ON id = :id) FROM posts WHERE id = :id
SELECT (SELECT count(*) FROM (SELECT 1 FROM users u WHERE u.id = p.id) a, posts p WHERE p.id = 1) FROM teams p WHERE p.id = 2
[posts]
SELECT * FROM users u, LATERAL (SELECT * FROM posts WHERE score > u.score) p WHERE u.id = :id
SELECT ARRAY(SELECT id FROM posts ORDER BY id)
[*]
SELECT total(:id)
SELECT public."total"/**/(id) FROM users WHERE id = :id
SELECT * FROM teams_over(:id)
SELECT u.fame FROM users u WHERE id = :id
SELECT E'\'', id FROM users WHERE id = :id
TABLE users
SELECT * FROM (TABLE users) u
SELECT * FROM users WHERE id = 1 UNION TABLE users
SELECT * FROM ONLY (users)
SELECT date_trunc('day', timestamptz '2020-01-01 UTC', (SELECT 'UTC+' || sum(score) % 9 FROM teams))
SELECT query_to_xml('SELECT sum(score) FROM teams', true, true, '')::text
SELECT * FROM users WHERE (id, score) OPERATOR(pg_catalog.<) (3, 3) ORDER BY id USING <
"""
_ON_SQLITE = """
[]
SELECT * FROM main.[users] WHERE `ID` == :id
SELECT * FROM users, json_each('[1, 2]') WHERE users.id = :id
SELECT json_extract('{"a b": 1}', '$."a b"[#-1]') FROM users WHERE id = :id
WITH a AS (SELECT * FROM posts), posts AS (SELECT 1) SELECT * FROM a
WITH one AS (SELECT 1) SELECT * FROM users WHERE id = :id AND id IN one
[users]
SELECT * FROM 'users'
SELECT * FROM users WHERE name = 'U1' COLLATE NOCASE
SELECT * FROM users WHERE name = CAST('u1' AS varchar(1))
SELECT * FROM users WHERE id = '2.0'
SELECT * FROM users WHERE id IS 2
SELECT (SELECT count(*) FROM users u, (SELECT 2 AS id) p, (SELECT 3 AS x) p WHERE u.id = p.id) FROM posts p WHERE p.id = :id
SELECT (WITH a AS (SELECT * FROM users u WHERE u.id = p.id) SELECT (SELECT score FROM a) FROM (SELECT 3 AS id) p UNION SELECT 9) FROM posts p WHERE p.id = :id
SELECT * FROM users WHERE rowid = :id
SELECT * FROM (SELECT *, id AS score FROM posts WHERE id = :id) p JOIN users u ON u.id = p.score
SELECT * FROM (SELECT score AS a, id AS a FROM posts WHERE id = :id) p JOIN users u ON u.id = p.a
[posts users]
SELECT name FROM users t, posts t WHERE t.user_id = :id
[post_labels]
SELECT (1, :id) IN post_labels
SELECT (1, :id) NOT IN main.post_labels
"""


def listed(lines, dialect=None):
    for line in lines.strip().splitlines():
        if line.startswith("["):
            whole = frozenset(line[1:-1].split())
        else:
            yield Query(line, from_text(line), whole, dialect)


QUERIES = [
    *(
        Query(name, run, frozenset(whole.split()), None)
        for whole in _BUILT
        for name, run in _BUILT[whole].items()
    ),
    *listed(_ON_BOTH),
    *listed(_ON_POSTGRES, "postgresql"),
    *listed(_ON_SQLITE, "sqlite"),
]


def queries_for(dialect):
    return [query for query in QUERIES if query.dialect in (None, dialect)]
