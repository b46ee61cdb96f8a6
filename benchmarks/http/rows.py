"""The speed rows of the response caches."""

from benchmarks.setups import Tier

from . import pages
from .adapters import CONSTANT_BYTES, NO_MIDDLEWARE
from .speed import PageRow

_BROWSER = {
    "User-Agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) "
    "Chrome/131.0.0.0 Safari/537.36",
    "Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,*/*;q=0.8",
    "Accept-Encoding": "gzip, deflate, br, zstd",
    "Accept-Language": "en-GB,en;q=0.9",
    "Connection": "keep-alive",
    "Cookie": "_ga=GA1.1.1234567890.1700000000; _gid=GA1.1.987654321.1700000000",
    "Priority": "u=0, i",
    "Referer": "https://shop.example/",
    "Sec-Ch-Ua": '"Chromium";v="131", "Not_A Brand";v="24"',
    "Sec-Ch-Ua-Mobile": "?0",
    "Sec-Ch-Ua-Platform": '"Linux"',
    "Sec-Fetch-Dest": "document",
    "Sec-Fetch-Mode": "navigate",
    "Sec-Fetch-Site": "same-origin",
    "Sec-Fetch-User": "?1",
    "Upgrade-Insecure-Requests": "1",
}


def _passed_on(name, title, path, **options):
    return PageRow(name, title, path, peer_tier=None, limit=NO_MIDDLEWARE, hits=False, **options)


PAGE_ROWS = (
    PageRow("page-1k", "Hits on a 1 kB page", pages.SMALL, limit=CONSTANT_BYTES),
    PageRow("page-90k", "Hits on a 90 kB page", pages.LARGE, limit=CONSTANT_BYTES),
    PageRow("page-redis", "A 1 kB page with `memory_bytes=0`", pages.SMALL, Tier.REDIS),
    PageRow("page-browser", "A 1 kB page with a browser's headers", pages.SMALL, headers=_BROWSER),
    PageRow("page-process", "A 1 kB page with no Redis", pages.SMALL, Tier.PROCESS, Tier.PROCESS),
    _passed_on("pass-no-rule", "A path with no rule", pages.NO_RULE),
    _passed_on(
        "pass-credentials", "A request with credentials", pages.SMALL, headers={"Authorization": "Bearer ann"}
    ),
    _passed_on("pass-uncacheable", "A page known to be uncacheable", pages.UNCACHEABLE),
)
