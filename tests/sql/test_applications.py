"""What applications do around a watch: Alembic, test fixtures, and the habits of their frameworks."""

import subprocess
import sys

import pytest

ENV = """
from alembic import context
from sqlalchemy import MetaData, create_engine

url = context.config.get_main_option("sqlalchemy.url")
if context.is_offline_mode():
    context.configure(url=url)
    context.run_migrations()
else:
    with create_engine(url).begin() as connection:
        context.configure(connection=connection, target_metadata=MetaData())
        context.run_migrations()
"""
MIGRATION = """
from alembic import op
from asyncguard.sqlalchemy import install

revision, down_revision = "1", None

def upgrade():
    install(op.get_bind())
"""


@pytest.fixture
def database(postgres):
    return postgres.new_database()


@pytest.fixture
def alembic(postgres, database, tmp_path):
    """The command, in a project that has no models and whose `env.py` knows nothing of the cache."""
    url = postgres.url(database, "psycopg")
    (ini := tmp_path / "alembic.ini").write_text(
        f"[alembic]\nscript_location = {tmp_path}\nsqlalchemy.url = {url}\n"
    )
    (tmp_path / "env.py").write_text(ENV)
    (tmp_path / "versions").mkdir()
    (tmp_path / "versions" / "1.py").write_text(MIGRATION)

    def run(*arguments, first="alembic"):
        command = [
            sys.executable,
            "-c",
            f"import {first}, alembic.config; alembic.config.main()",
            "-c",
            ini,
            *arguments,
        ]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout

    return run


@pytest.mark.parametrize("first", ["alembic", "asyncguard"])
def test_autogenerate_drops_a_table_with_no_model_but_not_the_outbox(alembic, postgres, database, first):
    alembic("upgrade", "head")
    postgres.execute(database, "CREATE TABLE leftover AS SELECT id FROM asyncguard_outbox")
    operations = alembic("check", first=first).partition("New upgrade operations detected")[2]
    assert "leftover" in operations
    assert "asyncguard" not in operations


def test_an_offline_migration_is_told_why_it_cannot_install(alembic):
    assert "run this migration without --sql" in alembic("upgrade", "head", "--sql")
