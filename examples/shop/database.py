"""The shop's SQL. Nothing here knows of a cache."""

import json

from msgspec.structs import astuple

from .models import Details, Offer, Product
from .pool import Pool
from .settings import LISTING_DELAY, LOOKUP_DELAY

SAMPLE_PRODUCTS = 10_000

pool = Pool(f"""
    CREATE TABLE IF NOT EXISTS products (
        name TEXT, category TEXT, cents INTEGER, stock INTEGER, id INTEGER PRIMARY KEY AUTOINCREMENT
    );
    WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {SAMPLE_PRODUCTS})
    INSERT INTO products (name, category, cents, stock)
    SELECT 'Product ' || n, CASE n % 2 WHEN 0 THEN 'tea' ELSE 'coffee' END, 100 + n * 37 % 5000, n % 50
    FROM numbers WHERE NOT EXISTS (SELECT 1 FROM products);
""")


async def all_ids() -> list[int]:
    return [id for (id,) in await pool.query("all_ids", "SELECT id FROM products", delay=LISTING_DELAY)]


async def product(id: int) -> Product | None:
    return (await products([id])).get(id)


async def products(ids: list[int]) -> dict[int, Product]:
    sql = "SELECT * FROM products WHERE id IN (SELECT value FROM json_each(?))"
    rows = await pool.query("products", sql, [json.dumps(ids)], LOOKUP_DELAY)
    return {row[-1]: Product(*row) for row in rows}


async def newest() -> list[Offer]:
    sql = "SELECT id, name, cents FROM products ORDER BY id DESC LIMIT 10"
    return [Offer(*row) for row in await pool.query("newest", sql, delay=LISTING_DELAY)]


async def cheapest(category: str) -> list[Offer]:
    sql = "SELECT id, name, cents FROM products WHERE category = ? ORDER BY cents, id LIMIT 20"
    return [Offer(*row) for row in await pool.query("cheapest", sql, [category], LISTING_DELAY)]


async def insert(details: Details) -> Product:
    sql = "INSERT INTO products (name, category, cents, stock) VALUES (?, ?, ?, ?) RETURNING *"
    (row,) = await pool.query("insert", sql, astuple(details))
    return Product(*row)


async def update(id: int, details: Details) -> Product | None:
    sql = "UPDATE products SET name = ?, category = ?, cents = ?, stock = ? WHERE id = ? RETURNING *"
    return await _change("update", sql, id, *astuple(details))


async def delete(id: int) -> Product | None:
    return await _change("delete", "DELETE FROM products WHERE id = ? RETURNING *", id)


async def _change(name: str, sql: str, id: int, *values: object) -> Product | None:
    # As text, because sqlite3 raises on an integer past 64 bits, and a URL can hold one.
    rows = await pool.query(name, sql, [*values, str(id)])
    return Product(*rows[0]) if rows else None
