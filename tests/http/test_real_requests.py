"""Anonymous visitors share pages, whatever their browser, its scripts and the proxies on the way add."""

import random
import re
import tomllib
from pathlib import Path
from uuid import UUID

import pytest
from starlette.responses import PlainTextResponse

from asyncguard import CacheMiddleware, Rule
from tests.http.support import Origin, get

SAMPLES = tomllib.loads((Path(__file__).parent / "real_requests.toml").read_text())
USERS = SAMPLES.pop("users")["lines"].splitlines()
ANONYMOUS = {name: lines for group in SAMPLES.values() for name, lines in group.items()}
COUNTRIES = {
    "Cloudflare": "cf-ipcountry",
    "CloudFront": "cloudfront-viewer-country",
    "App Engine": "x-appengine-country",
    "Vercel": "x-vercel-ip-country",
}


def visit(app, number, *samples):
    chance, address = random.Random(number), f"203.0.113.{number}"
    values = {
        "n": lambda: f"{number:02}",
        "ip": lambda: address,
        "hex": lambda: chance.randbytes(16).hex(),
        "uuid": lambda: str(UUID(bytes=chance.randbytes(16))),
    }
    lines = [line for sample in samples for line in sample.splitlines()]
    pairs = [re.sub(r"<(\w+)>", lambda found: values[found[1]](), line).split(":", 1) for line in lines]
    return get(app, "/", [(name, value.strip()) for name, value in pairs], client=(address, 4000))


@pytest.fixture(params=["with a ttl", "with no rules"])
def site(request, cache):
    def make(read=lambda request: "page", **options):
        headers, rules = (None, [Rule("/", ttl=60)])
        if request.param == "with no rules":
            headers, rules = {"cache-control": "max-age=60"}, None
        origin = Origin(lambda request: PlainTextResponse(str(read(request)), headers=headers))
        return CacheMiddleware(origin, cache, rules, **options)

    return make


@pytest.mark.parametrize("names", [*ANONYMOUS, "Cloudflare+Heroku+Sentry+Datadog+htmx 2+OneTrust+Stripe"])
async def test_twenty_visitors_get_nineteen_hits(site, names, caplog):
    app, samples = site(), [ANONYMOUS[name] for name in dict.fromkeys(["chromium", *names.split("+")])]
    outcomes = [(await visit(app, number, *samples)).outcome for number in range(20)]
    assert outcomes[1:] == ["hit"] * 19
    assert caplog.messages == []


@pytest.mark.parametrize("library", SAMPLES["fragments"])
async def test_a_fragment_and_its_page_are_kept_apart(site, library):
    targets = ("hx-target", "turbo-frame", "x-up-target", "x-requested-with")
    app = site(lambda request: "".join(request.headers.get(name, "") for name in targets))
    fragment = ANONYMOUS[library]
    asked = ["", fragment, fragment.replace("out", "other")]
    for number, sample in enumerate(asked * 2):
        target = re.search(f"(?m)^(?:{'|'.join(targets)}): (.*)", sample)
        reply = await visit(app, number, sample)
        assert reply.text == (target[1] if target else "")
        assert number < len(asked) or reply.outcome == "hit"


@pytest.mark.parametrize("platform", COUNTRIES)
async def test_each_country_gets_its_own_page(site, platform):
    app = site(lambda request: request.headers[COUNTRIES[platform]])
    for number, country in enumerate(["DE", "FR"] * 2):
        reply = await visit(app, number, ANONYMOUS[platform].replace(": DE", f": {country}"))
        assert (reply.text, reply.outcome == "hit") == (country, number > 1)


@pytest.mark.parametrize(
    "options", [{}, {"credentials": []}, {"ignore_headers": ["cf-*", "x-a[mr]*", "x-ms-*"]}]
)
async def test_what_can_identify_a_user_never_shares(site, options):
    app = site(**options)
    await visit(app, 0)
    shared = [line for line in USERS if not (await visit(app, 1, line)).outcome.startswith("fwd=bypass")]
    assert shared == []
