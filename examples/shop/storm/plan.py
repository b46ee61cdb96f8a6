"""The conditions of a storm, which are the same for both sides, and its three failures."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from ..database import SAMPLE_PRODUCTS
from ..settings import PRODUCT_JITTER

UNGUARDED, GUARDED = SIDES = "unguarded", "guarded"

CONNECTIONS = 20
LOOKUP_DELAY = 0.04
LISTING_DELAY = 0.2
POPULAR_IDS = range(1, 301)


@dataclass(frozen=True)
class Failure:
    name: str
    story: str
    warm_up: str  # the path that is requested once, before the traffic
    next_path: Callable[[Random], str]
    status: int  # of a right answer


@dataclass(frozen=True)
class Plan:
    seconds: float
    rate: int
    redis_url: str | None

    @property
    def workers(self) -> int:
        return 4 if self.redis_url else 1

    # Lifetimes are scaled to the run, so that it sees the page expire twice and the products once.
    @property
    def page_ttl(self) -> float:
        return self.seconds * 0.25

    @property
    def product_ttl(self) -> float:
        return self.seconds * 0.7

    def failures(self) -> list[Failure]:
        return [
            Failure(
                "Stampede",
                f"One hot page, with a ttl of {self.page_ttl:.3g} s",
                warm_up="/categories/tea",
                next_path=lambda random: "/categories/tea",
                status=200,
            ),
            Failure(
                "Missing ids",
                "Random ids that do not exist",
                warm_up=f"/products/{SAMPLE_PRODUCTS}",
                next_path=lambda random: f"/products/{random.randrange(SAMPLE_PRODUCTS + 1, 10**9)}",
                status=404,
            ),
            Failure(
                "Mass expiry",
                f"{len(POPULAR_IDS)} products cached at once, with a ttl of {self.product_ttl:.3g} s",
                warm_up=f"/products?ids={','.join(map(str, POPULAR_IDS))}",
                next_path=lambda random: f"/products/{random.choice(POPULAR_IDS)}",
                status=200,
            ),
        ]

    def conditions(self) -> str:
        fleet = f"{self.workers} workers on Redis" if self.redis_url else "One worker, in memory"
        return (
            f"{fleet}; {self.rate} requests a second for {self.seconds:g} s.\n"
            "Unguarded is plain cache-aside with a fixed ttl."
            f" Guarded is asyncguard, with jitter={PRODUCT_JITTER} on products.\n"
            f"The database is SQLite with {CONNECTIONS} connections in all, and an artificial delay:"
            f" {LOOKUP_DELAY * 1000:g} ms a lookup, {LISTING_DELAY * 1000:g} ms a page."
        )

    def environment(self) -> dict[str, str]:
        settings = {
            "REDIS_URL": self.redis_url or "",
            "SHOP_PAGE_TTL": self.page_ttl,
            "SHOP_PRODUCT_TTL": self.product_ttl,
            "SHOP_CONNECTIONS": CONNECTIONS // self.workers,
            "SHOP_LOOKUP_DELAY": LOOKUP_DELAY,
            "SHOP_LISTING_DELAY": LISTING_DELAY,
        }
        return {name: str(value) for name, value in settings.items()}
