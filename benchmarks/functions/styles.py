"""Ways to write a cached function. Each gives `call(user_id)`."""

from benchmarks import values
from benchmarks.adapters.base import USER_KEY, Key
from benchmarks.results import require


class Database:
    """Answers at once, and counts its loads."""

    def __init__(self, value_of):
        self.value_of = value_of
        self.loads = 0

    def load(self, user_id):
        self.loads += 1
        return self.value_of(user_id)

    def loader(self):
        async def get_user(user_id: int):
            return self.load(user_id)

        return get_user


def positional(adapter, database):
    return adapter.cached(database.loader())


def shared(adapter, database):
    return adapter.shared(database.loader())


def template(adapter, database):
    return adapter.cached(database.loader(), USER_KEY)


def tagged(adapter, database):
    return adapter.tagged(database.loader(), USER_KEY, ["users", "owner:{user_id}"])


def partitioned(adapter, database):
    return adapter.partitioned(database.loader())


def get_or_load(adapter, database):
    return adapter.get_or_load(database.loader())


def record(adapter, database):
    record_type = type(database.value_of(0))

    async def get_user(user_id: int) -> record_type:
        return database.load(user_id)

    return adapter.cached_record(get_user, record_type)


def nested(adapter, database):
    """The loader calls another cached function for ten values, which all users have in common."""

    async def get_setting(number: int):
        return values.small_dict(number)

    setting = adapter.cached(get_setting)

    async def get_user(user_id: int):
        for number in range(10):
            require((await setting(number))["id"] == number, "gave a wrong answer")
        return database.load(user_id)

    return adapter.cached(get_user)


def several(adapter, database):
    async def get_user(user_id: int, locale: str, active: bool):
        return database.load(user_id)

    cached = adapter.cached(get_user)
    return lambda user_id: cached(user_id, "fr", True)


def keywords(adapter, database):
    async def get_user(user_id: int, locale: str = "en", active: bool = True):
        return database.load(user_id)

    cached = adapter.cached(get_user)
    return lambda user_id: cached(user_id=user_id, locale="fr")


def method(adapter, database):
    async def get_user(self, user_id: int):
        return database.load(user_id)

    class Users:
        shop = "north"
        get = adapter.cached(
            get_user, Key("{self.shop}:{user_id}", lambda self, user_id: f"{self.shop}:{user_id}")
        )

    users = Users()
    return lambda user_id: users.get(user_id)  # Binding the method is part of each call.


def blocking(adapter, database):
    def get_user(user_id: int):
        return database.load(user_id)

    return adapter.cached(get_user)
