"""Keeps Alembic's autogenerate from dropping the outbox. Importing this module installs its hook.

Alembic imports every migration before it compares, so the one that calls `install` brings the hook along.
"""

from typing import Any

from alembic import util
from alembic.autogenerate import comparators

# Before Alembic 1.18 there are no priorities, and its own comparison always comes first.
_LAST: dict[str, Any] = {"priority": util.DispatchPriority.LAST} if hasattr(util, "DispatchPriority") else {}


@comparators.dispatch_for("schema", **_LAST)
def _keep_our_tables(context: object, upgrade: Any, schemas: object) -> Any:
    upgrade.ops[:] = [each for each in upgrade.ops if not _is_ours(each)]


def _is_ours(step: object) -> bool:
    """It sees our schema under `include_schemas`, and the former release's tables until those are dropped."""
    table = str(getattr(step, "table_name", ""))
    return getattr(step, "schema", None) == "asyncguard" or table.startswith("asyncguard_")
