import pytest

from asyncguard._http.rules import known
from asyncguard._http.rules.conditions import excerpt
from asyncguard._http.rules.fields import directives, end_to_end, http_date, printable_name
from asyncguard._http.rules.freshness import Defaults, Freshness, assess
from asyncguard._http.rules.variants import selector, varies_on
from asyncguard._http.sharing.headers import HeaderSorter, Lists

NOW = 784111777
DATE = "Sun, 06 Nov 1994 08:49:37 GMT"
EARLIER = "Sun, 06 Nov 1994 08:49:27 GMT"
LATER = "Sun, 06 Nov 1994 08:50:37 GMT"


def headers(*lines):
    return [tuple(line.encode().split(b": ", 1)) for line in lines]


@pytest.mark.parametrize(
    "text", [DATE, DATE.upper(), "Sunday, 06-Nov-94 08:49:37 GMT", "Sun Nov  6 08:49:37 1994"]
)
def test_the_three_date_forms(text):
    assert http_date(text.encode(), NOW) == NOW


@pytest.mark.parametrize(
    "text",
    [
        "",
        "0",
        DATE.replace("GMT", "UTC"),
        DATE.replace("06", "31"),
        DATE.replace("1994", "0000"),
        f"{DATE}, {DATE}",
    ],
)
def test_anything_else_is_no_date(text):
    assert http_date(text.encode(), NOW) is None


def test_a_two_digit_year_is_at_most_fifty_years_ahead():
    assert http_date(b"Sunday, 06-Nov-44 08:49:37 GMT", NOW) > NOW
    assert http_date(b"Sunday, 06-Nov-45 08:49:37 GMT", NOW) < NOW


def test_directives_are_not_found_inside_quotes():
    found = directives(rb'x="a\", max-age=9", Max-Age="1",, max-age=2')
    assert found.keys() == {b"x", b"max-age"}
    assert found[b"max-age"] == b"1"


def test_headers_that_connection_names_are_hop_by_hop():
    assert end_to_end(headers("connection: A, close", "a: 1", "b: 2", "upgrade: h2c")) == headers("b: 2")


def test_a_name_cannot_break_out_of_a_header_or_a_log_line():
    assert printable_name(b'x-a"\r\n\x1b\xff; b') == "x-ab"


@pytest.mark.parametrize(
    ("lines", "fresh"),
    [
        ([], 300),
        (["cache-control: public"], 300),
        (["cache-control: max-age=60"], 60),
        (["cache-control: max-age=60", "cache-control: s-maxage=5"], 5),
        (["cache-control: max-age=60", "age: 20, 50"], 40),
        (["cache-control: max-age=60", "age: -20"], 60),
        (["cache-control: max-age=60", f"date: {EARLIER}"], 50),
        (["cache-control: max-age=" + "9" * 5000], 2**31),
        (["cache-control: max-age=soon"], 0),
        (["cache-control: max-age=60, no-cache"], 0),
        (["cache-control: max-age=60, no-store, must-understand"], 60),
        (["pragma: no-cache"], 0),
        ([f"expires: {LATER}"], 60),
        (["expires: 0"], 0),
    ],
)
def test_a_response_states_its_lifetime_before_its_rule(lines, fresh):
    assert assess(200, headers(*lines), Defaults(ttl=300), NOW).fresh == fresh


@pytest.mark.parametrize(
    ("status", "line", "reason"),
    [
        (200, "set-cookie: a=b", "set-cookie"),
        (200, 'cache-control: max-age=9, PRIVATE="x"', "private"),
        (200, "cache-control: max-age=9, no-store", "no-store"),
        (200, "vary: accept, *", "vary"),
        (200, "vary: not a name", "vary"),
        (200, "content-type: text/event-stream; charset=utf-8", "stream"),
        (206, "cache-control: max-age=9", "status"),
        (429, "cache-control: max-age=9", "status"),
        (599, "cache-control: max-age=9, must-understand", "status"),
        (302, "location: /", "no-lifetime"),
        (500, f"last-modified: {EARLIER}", "no-lifetime"),
    ],
)
def test_responses_that_are_not_shared(status, line, reason):
    assert assess(status, headers(line), Defaults(ttl=300, null_ttl=30), NOW) == reason


@pytest.mark.parametrize(
    ("control", "expected"),
    [
        ("max-age=60", Freshness(10, 50, 7, 8)),
        ("max-age=60, stale-while-revalidate=0, stale-if-error=2", Freshness(10, 50, 0, 2)),
        ("max-age=5", Freshness(10, 0, 2, 3)),
        ("max-age=60, must-revalidate, stale-if-error=2", Freshness(10, 50, 0, 0)),
        ("s-maxage=60, stale-while-revalidate=2", Freshness(10, 50, 2, 0)),
    ],
)
def test_stale_windows(control, expected):
    rule = Defaults(stale_while_revalidate=7, stale_if_error=8)
    assert assess(200, headers(f"cache-control: {control}", "age: 10"), rule, NOW) == expected


def test_only_a_response_from_another_cache_ages_on_its_way():
    assert assess(200, headers("cache-control: max-age=1"), Defaults(), NOW, delay=2).fresh == 1
    assert assess(200, headers("cache-control: max-age=9", "age: 1"), Defaults(), NOW, delay=2).fresh == 6


def test_a_compressed_response_varies_even_if_it_does_not_say_so():
    assert varies_on(headers("content-encoding: gzip", "vary: Foo")) == (b"accept-encoding", b"foo")


def test_selecting_headers_match_after_normalization_only():
    def of(*lines):
        return selector((b"accept-language", b"cookie"), headers(*lines))

    assert of("accept-language: en, de") == of("accept-language: EN", "accept-language: de", "other: 1")
    different = [of(), of("cookie: "), of("cookie: a,b"), of("cookie: a, b"), of("accept-language: a,b")]
    assert len(set(different)) == len(different)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (['if-none-match: "x", W/"a,b"'], (304, 0, 0)),
        (["if-none-match: *"], (304, 0, 0)),
        (['if-none-match: "x"', f"if-modified-since: {LATER}"], None),
        ([f"if-modified-since: {DATE}"], (304, 0, 0)),
        ([f"if-modified-since: {EARLIER}"], None),
        (["if-modified-since: yesterday"], None),
        (["range: bytes=2-4"], (206, 2, 5)),
        (["range: bytes=2-"], (206, 2, 10)),
        (["range: bytes=-3"], (206, 7, 10)),
        (["range: bytes=-30"], (206, 0, 10)),
        (["range: bytes=2-" + "9" * 5000], (206, 2, 10)),
        (["range: bytes=10-"], (416, 0, 0)),
        (["range: bytes=-0"], (416, 0, 0)),
        (["range: bytes=4-2"], None),
        (["range: bytes=-"], None),
        (["range: bytes=0-1,4-5"], None),
        (["range: pages=1-2"], None),
        (["range: bytes=2-4", 'if-range: "a,b"'], (206, 2, 5)),
        (["range: bytes=2-4", f"if-range: {DATE}"], (206, 2, 5)),
        (["range: bytes=2-4", 'if-range: W/"a,b"'], None),
        (["range: bytes=2-4", f"if-range: {LATER}"], None),
    ],
)
def test_conditions_and_ranges(lines, expected):
    response = headers('etag: "a,b"', f"last-modified: {DATE}")
    part = excerpt(headers(*lines), 200, response, 10, NOW)
    assert (part and (part.status, part.start, part.stop)) == expected
    assert excerpt(headers(*lines), 404, response, 10, NOW) is None


@pytest.mark.parametrize(
    "cookie",
    ["session=1", "_ga=1; session=1", "_ga=1 session=1", "_ga=1,session=1", "_GA=1", "token", "=_ga"],
)
def test_a_cookie_that_is_not_only_analytics_is_a_credential(cookie):
    assert HeaderSorter().sort(headers(f"cookie: {cookie}")).startswith(b"cookie:")


def test_ignored_names_are_harmless_unless_they_are_in_the_key():
    screen = HeaderSorter(
        Lists(ignore_headers=("x-app-*",), ignore_cookies=("theme*",)), vary=[b"x-app-tenant"]
    )
    request = headers(
        "cookie: _ga=1; _ga_X=2; theme2=dark", "x-app-build: 7", "x-app-tenant: a", "range: bytes=1-"
    )
    for _ in range(2):
        assert screen.sort(request) == (headers("x-app-tenant: a"), headers("range: bytes=1-"))


HEADER_MEANINGS = ("harmless", "personal", "tracing", "origin", "selecting", "credentials")


@pytest.mark.parametrize("meanings", [HEADER_MEANINGS, ("cookies", "credential_cookies")])
def test_no_name_or_pattern_in_the_table_has_two_meanings(meanings):
    names = {meaning: getattr(known, meaning.upper()) for meaning in meanings}
    for meaning, own in names.items():
        for text in own.texts:
            example = text.replace("*", "x").encode()
            assert [each for each in meanings if text.encode() in names[each] or example in names[each]] == [
                meaning
            ]


def test_the_table_is_well_formed():
    for software in known.SOFTWARE.values():
        assert software["docs"].startswith("https://")
        assert set(software) <= {
            "docs",
            *HEADER_MEANINGS,
            "cookies",
            "credential_cookies",
            "credential_query",
            *("scope", "tenants", "variables", "variable_names"),
        }
        for meaning in (*HEADER_MEANINGS, "credential_query"):
            assert all(name == name.lower() for name in software.get(meaning, ()))


def test_a_pattern_of_the_users_covers_no_known_credential():
    screen = HeaderSorter(Lists(ignore_headers=("cf-*", "x-csrf-token"), ignore_cookies=("s*", "csrftoken")))
    assert screen.sort(headers("cf-access-jwt-assertion: 1")) == b"cf-access-jwt-assertion"
    assert screen.sort(headers("cookie: skin=1; sessionid=1")) == b"cookie:sessionid"
    assert screen.sort(headers("cf-new: 1", "x-csrf-token: 1", "cookie: skin=1; csrftoken=1")) == ([], [])


def test_forwarded_is_in_the_key_without_its_addresses():
    def key(value):
        return HeaderSorter().sort(headers(f"forwarded: {value}"))

    assert key("for=192.0.2.1;host=a") == key('For="[2001:db8::1]:80";host=a') != key("for=192.0.2.1;host=b")
    assert key("for=1;host=a.for=1") != key("for=1;host=a.for=2")
