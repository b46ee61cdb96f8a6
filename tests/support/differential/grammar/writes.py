"""Transactions, as lists of statements. Most change one column of one row, so that nothing hides a miss."""

from sqlalchemy.exc import IntegrityError

from .schema import TABLES, VALUES, Base, kind_of

_ROWS = 4  # in a table, when a round begins
_MANY = 250  # more rows than a trigger lists


def _value(random, column):
    is_null = column.nullable and random.random() < 0.15
    return "NULL" if is_null else repr(random.choice(VALUES[kind_of(column)]))


def _columns(table):
    return [column for column in table.columns if column.computed is None]


def _key(table):
    return next(iter(table.primary_key), table.columns[0])


def _insert(random, table, verb="INSERT"):
    names = ", ".join(column.name for column in _columns(table))
    values = ", ".join(_value(random, column) for column in _columns(table))
    return f"{verb} INTO {table.name} ({names}) VALUES ({values})"


def _where(random, table):
    key = _key(table)
    return f"WHERE {key.name} = {_value(random, key)}".replace("= NULL", "IS NULL")


def _change(random, table):
    column = random.choice(_columns(table))
    return f"{column.name} = {_value(random, column)}"


def _swap_keys(random, table):
    """The table ends with the keys that it had, each on another row."""
    key = _key(table)
    first, second = map(repr, random.sample(VALUES[kind_of(key)], 2))
    spare = {"number": "99", "text": "'z'", "uuid": repr("f" * 32)}[kind_of(key)]
    moves = [(first, spare), (second, first), (spare, second)]
    return [f"UPDATE {table.name} SET {key.name} = {new} WHERE {key.name} = {old}" for old, new in moves]


def _statements(random, dialect, table):
    other = random.choice(_columns(table))
    update, row = f"UPDATE {table.name} SET", _where(random, table)
    first, second = random.sample(_columns(table), 2)
    both = f"{first.name} = {_value(random, first)}, {second.name} = {_value(random, second)}"
    upsert = f"{_insert(random, table)} ON CONFLICT ({', '.join(table.primary_key.columns.keys())}) DO UPDATE"
    choices = [
        (50, [f"{update} {_change(random, table)} {row}"]),
        (5, [f"{update} {both} {row}"]),
        (4, [f"{update} {_change(random, table)} WHERE {other.name} >= {_value(random, other)}"]),
        (2, [f"{update} {other.name} = {other.name}"]),
        (22, [_insert(random, table)]),
        (8, [f"DELETE FROM {table.name} {row}"]),
        (2, [f"DELETE FROM {table.name} {row}", _insert(random, table)]),
        (2, _swap_keys(random, table)),
        (3 * bool(table.primary_key), [f"{upsert} SET {_change(random, table)}"]),
        (2 * (dialect == "sqlite"), [_insert(random, table, "REPLACE")]),
        (0.3, [f"{update} score = 7 - coalesce(score, 1) {row}"] * _MANY + [f"{update} {both}"]),
    ]
    weights, statements = zip(*choices, strict=True)
    return random.choices(statements, weights)[0]


def _commit(engine, statements):
    """Whether it found a row, and broke no constraint."""
    try:
        with engine.begin() as connection:
            return sum(connection.exec_driver_sql(sql).rowcount for sql in statements) > 0
    except IntegrityError:
        return False


def write(engine, random, tables):
    """Commit a transaction, and give its statements."""
    while True:
        statements = []
        while not statements or random.random() < 0.15:
            statements += _statements(random, engine.dialect.name, TABLES[random.choice(tables)])
        if _commit(engine, statements):
            return list(dict.fromkeys(statements))


def refill(engine, random):
    """Bring each table back to a few rows."""
    for table in Base.metadata.sorted_tables:
        with engine.connect() as connection:
            missing = _ROWS - len(connection.execute(table.select()).all())
        for _ in range(30):
            if missing > 0:
                missing -= _commit(engine, [_insert(random, table)])
            elif missing < 0:
                missing += _commit(engine, [f"DELETE FROM {table.name} {_where(random, table)}"])
