"""Queries as the ORM writes them, with each of its ways to load related rows."""

from sqlalchemy import func, inspect, select
from sqlalchemy.orm import aliased, joinedload, lazyload, selectinload, subqueryload

from .schema import MODELS, VALUES, kind_of

_LOADERS = [joinedload, joinedload, joinedload, selectinload, selectinload, subqueryload, lazyload]


def _relations(model, tables):
    relations = inspect(model).mapper.relationships
    return [each for _, each in sorted(relations.items()) if each.target.name in tables]


def _column(random, model):
    column = random.choice(inspect(model).mapper.local_table.columns.values())
    return getattr(model, column.name), VALUES[kind_of(column)]


def _keys(model):
    return [getattr(model, column.name) for column in inspect(model).mapper.primary_key]


def _condition(random, model):
    column, values = _column(random, model)
    value = random.choice(values)
    return random.choice(
        [column == value, column != value, column >= value, column.is_(None), column.in_(values[::2])]
    )


def _loads(random, model, tables, depth=0):
    """The options, and the tree of the relationships that the answer shows."""
    options, tree = [], {}
    for relation in _relations(model, tables):
        if random.random() < (0.6, 0.3, 0.15, 0)[depth]:
            target, attribute = relation.mapper.class_, getattr(model, relation.key)
            if random.random() < 0.1:
                attribute = attribute.and_(_condition(random, target))
            loader = random.choice(_LOADERS)
            is_inner = loader is joinedload and random.random() < 0.15
            option = joinedload(attribute, innerjoin=True) if is_inner else loader(attribute)
            if random.random() < 0.1:
                option = option.load_only(_column(random, target)[0])
            inner, tree[relation.key] = _loads(random, target, tables, depth + 1)
            options.append(option.options(*inner))
    return options, tree


def _shown(value, tree):
    if isinstance(value, list):
        return sorted(repr(_shown(each, tree)) for each in value)
    if value is None:
        return None
    related = {name: _shown(getattr(value, name), inner) for name, inner in tree.items()}
    return [getattr(value, column.name) for column in value.__table__.columns], related


def _filtered(random, model, tables):
    """A statement, and what it may be sorted by."""
    statement, sortable = select(model), [model]
    while random.random() < 0.5:
        statement = statement.where(_condition(random, model))
    if (relations := _relations(model, tables)) and random.random() < 0.4:
        relation = random.choice(relations)
        attribute, other = getattr(model, relation.key), aliased(relation.mapper.class_)
        if random.random() < 0.3:
            exists = attribute.of_type(other).any if relation.uselist else attribute.of_type(other).has
            return statement.where(exists(_condition(random, other))), sortable
        statement = statement.join(attribute.of_type(other), isouter=random.random() < 0.5)
        sortable.append(other)
        if random.random() < 0.5:
            statement = statement.where(_condition(random, other))
    return statement, sortable


def draw_orm(random, tables):
    """A description, and a function from a session to the answer."""
    model = MODELS[random.choice([name for name in tables if name in MODELS])]
    options, tree = _loads(random, model, tables)
    if random.random() < 0.35:
        key = tuple(random.choice(VALUES[kind_of(column)]) for column in inspect(model).primary_key)
        described = f"get {key} and {tree} by {select(model).options(*options)}"
        return described, lambda session: repr(_shown(session.get(model, key, options=options), tree))

    statement, sortable = _filtered(random, model, tables)
    column = _column(random, random.choice(sortable))[0]
    order = [random.choice([column, column.desc()])] if random.random() < 0.7 else []
    statement = statement.order_by(*order, *(key for each in sortable for key in _keys(each)))
    if random.random() < 0.6:
        statement = statement.limit(random.randint(1, 3)).offset(random.choice([None, None, 1, 2]))
    if random.random() < 0.25:
        columns = [_column(random, each)[0] for each in sortable * 2]
        count = select(func.count()).select_from(statement.subquery())
        statement = random.choice([count, statement.with_only_columns(*_keys(model), *columns)])
        return _described(statement), lambda session: repr(session.execute(statement).all())
    statement = statement.options(*options)

    def run(session):
        return repr([_shown(each, tree) for each in session.scalars(statement).unique().all()])

    return f"{tree} by {_described(statement)}", run


def _described(statement):
    compiled = statement.compile()
    return f"{compiled} with {compiled.params}"
