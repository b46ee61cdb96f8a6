"""A parameter or a field with a secret's name is shown in no log and by no `inspect`."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncguard import Cache
from asyncguard._secrets import is_secret, masked, masked_text

SECRET = "hunter2"
KEYS = [None, "login:{token}:{id}", "login:{id}:{token}", "{token}:login-of:{id}:all"]


@dataclasses.dataclass
class Account:
    name: str
    hashed_password: str
    more: dict


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("token", [SECRET, f"a b:{SECRET},c", SECRET * 100], ids=["plain", "odd", "long"])
async def test_the_log_hides_a_token_in_a_key(key, token, caplog):
    @Cache(partition=lambda: "acme").cached(ttl=60, key=key)
    async def login(token: str, id: int):
        return object()

    await login(token, 7)
    assert "is not cached" in caplog.text
    assert "<hidden>" in caplog.text
    assert SECRET not in caplog.text


async def test_a_loader_that_calls_itself_and_a_lost_invalidation_hide_it(script):
    @Cache().cached(ttl=60, key="circle:{token}")
    async def circle(token: str):
        return await circle(token)

    with pytest.raises(RecursionError, match="circle:<hidden>"):
        await circle(SECRET)
    source = f"""
        from asyncguard import Cache
        cache = Cache(namespace="unconfigured")
        login = cache.cached(ttl=60, key="login:{{token}}", tags="device:{{token}}")(lambda token: 1)
        login.invalidate("{SECRET}")
        cache.sync.invalidate_tags("device:{SECRET}")
        """
    assert "key 'login:<hidden>', tag 'device:<hidden>'" in script(source).stderr


async def test_inspect_hides_secrets_and_the_key_stays_as_it_is(cache):
    @cache.cached(ttl=60, key="grant:{api_key}")
    async def grant(api_key: str):
        return 1

    @cache.cached(ttl=60, key="account:{token}", tags="device:{token}")
    async def account(token: str):
        await grant(token)
        return [Account("Ann", SECRET, {"accessToken": SECRET})]

    async with cache:
        value = await account(SECRET)
        info = await account.inspect(SECRET)
    assert account.key(SECRET) == f"account:{SECRET}"
    assert (info.key, *info.tags, *info.depends_on) == (
        "account:<hidden>",
        "device:<hidden>",
        "grant:<hidden>",
    )
    assert "Account(name='Ann', hashed_password=<hidden>, more={'accessToken': <hidden>})" in repr(info)
    assert SECRET not in repr(info)
    assert info.value == value


@given(st.text(), st.text(), st.sampled_from(KEYS))
def test_no_text_around_a_secret_brings_it_out(before, after, key):
    @Cache().cached(ttl=60, key=key)
    def login(token: str, id: int): ...

    assert SECRET not in masked(login.key(before + SECRET + after, 7))


def test_other_names_are_shown():
    assert all(map(is_secret, ["token", "X-Api-Key", "passwordHash", "SESSION_ID", "user.otp"]))
    assert not any(map(is_secret, ["id", "key", "secretary", "tokenizer", "passenger", "hotpot"]))
    assert masked("app.f(token='a',id=7)") == "app.f(token=<hidden>,id=7)"
    assert masked("user:42") == "user:42"
    assert masked_text("401 for /me?access_token=a&page=2") == "401 for /me?access_token=<hidden>&page=2"


@pytest.mark.parametrize("value", [f"Bearer {SECRET}", f"it's a {SECRET}", f"'\" {SECRET}", b"a hunter2"])
def test_a_quoted_secret_is_hidden_past_its_spaces(value):
    fields = {"authorization": value, "id": 7}
    assert masked_text(f"failed for {fields}") == "failed for {'authorization': <hidden> 'id': 7}"


@dataclasses.dataclass(frozen=True)
class Login:
    token: str


async def test_inspect_hides_a_secret_in_the_key_of_a_dict_or_under_a_name_in_bytes(cache):
    @cache.cached(ttl=60)
    async def rows():
        return {Login(SECRET): {b"password": SECRET.encode()}}

    async with cache:
        await rows()
        assert "{Login(token=<hidden>): {b'password': <hidden>}}" in repr(await rows.inspect())
