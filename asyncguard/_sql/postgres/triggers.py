"""Installing and removing the triggers and the outbox."""

from hashlib import blake2b

from sqlalchemy import Connection

from asyncguard._sql.postgres import catalog
from asyncguard._sql.postgres.catalog import VERBS, rows
from asyncguard._sql.schema import LONGEST_VALUE

NOTICE = "AG001"  # the SQLSTATE of a report
LISTENER = " [asyncguard]"  # ends the `application_name` of a connection that wants them

_MOST_ROWS = 200  # that a statement reports one by one
_MOST_IN_THE_OUTBOX = 5000
# With no sequence, which would change what `lastval()` gives the writer.
_TABLES = """
    CREATE TABLE IF NOT EXISTS {home}.asyncguard_outbox (
        id uuid PRIMARY KEY, due timestamptz NOT NULL, report text NOT NULL,
        done text[] NOT NULL DEFAULT '{{}}'
    );
    CREATE TABLE IF NOT EXISTS {home}.asyncguard_followers (
        name text PRIMARY KEY, seen timestamptz NOT NULL
    )"""
_FUNCTION = """
    CREATE OR REPLACE FUNCTION {home}.{name}() RETURNS {returns} LANGUAGE plpgsql
    SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $asyncguard$
    DECLARE
        report text := '[]';
        olds json;
        news json;
        gained text[];
        row_id uuid := gen_random_uuid();
        is_heard boolean := right(current_setting('application_name'), {listener_length}) = {listener};
    BEGIN
        {describe}
        -- Outside any EXCEPTION block, where each insert would use up a subtransaction's id.
        IF to_regclass({outbox_text}) IS NOT NULL THEN
            -- A writer that hears of its write gets time to invalidate by itself.
            INSERT INTO {home}.asyncguard_outbox VALUES (
                row_id, clock_timestamp() + CASE WHEN is_heard THEN interval '0.5 s' ELSE '0' END, report
            );
            IF row_id::text LIKE '00%' AND pg_relation_size({outbox_text}) > 500000 THEN
                BEGIN  -- Nobody follows. The oldest rows give way to one that says "everything".
                    DELETE FROM {home}.asyncguard_outbox WHERE id IN (
                        SELECT id FROM {home}.asyncguard_outbox WHERE due < (
                            SELECT due FROM {home}.asyncguard_outbox ORDER BY due DESC OFFSET {most} LIMIT 1
                        ) FOR UPDATE SKIP LOCKED
                    );
                    IF FOUND THEN
                        INSERT INTO {home}.asyncguard_outbox VALUES (gen_random_uuid(), now(), '[]');
                    END IF;
                EXCEPTION WHEN OTHERS THEN NULL;
                END;
            END IF;
        END IF;
        IF is_heard THEN
            RAISE INFO USING ERRCODE = '{notice}', MESSAGE = row_id || report;
        END IF;
        RETURN {result};
    END $asyncguard$"""
# If a column has been renamed or dropped since, the report stays at "everything".
_DESCRIBE_WRITE = """
        BEGIN
            IF TG_OP IN ('UPDATE', 'DELETE') THEN
                SELECT json_agg(p) INTO olds FROM (SELECT {pins} p FROM old_rows r LIMIT {too_many}) s;
            END IF;
            IF TG_OP IN ('UPDATE', 'INSERT') THEN
                SELECT json_agg(p) INTO news FROM (SELECT {pins} p FROM new_rows r LIMIT {too_many}) s;
            END IF;
            IF TG_OP <> 'TRUNCATE' AND olds IS NULL AND news IS NULL THEN
                RETURN NULL;
            ELSIF json_array_length(coalesce(news, olds)) < {too_many} THEN
                report := json_build_array(TG_ARGV[0], {columns}, olds, news);
            ELSE
                IF TG_OP = 'UPDATE' THEN
                    gained := array_remove(ARRAY[{gained}]::text[], NULL);
                ELSE
                    gained := CASE WHEN TG_OP = 'INSERT' THEN {columns} ELSE '{{}}' END;
                END IF;
                report := json_build_array(TG_ARGV[0], gained);
            END IF;
        EXCEPTION WHEN OTHERS THEN NULL;
        END;"""
_DESCRIBE_DDL = """
        IF NOT EXISTS (
            SELECT FROM pg_event_trigger_ddl_commands() WHERE schema_name IS DISTINCT FROM 'pg_temp'
        ) AND TG_TAG !~ '^DROP' THEN
            RETURN;
        END IF;"""
_DDL = """
    CREATE EVENT TRIGGER asyncguard_ddl ON ddl_command_end WHEN TAG IN (
        'ALTER FUNCTION', 'ALTER POLICY', 'ALTER SCHEMA', 'ALTER TABLE', 'ALTER TYPE', 'ALTER VIEW',
        'CREATE FUNCTION', 'CREATE POLICY', 'CREATE VIEW', 'DROP POLICY', 'DROP SCHEMA', 'DROP TRIGGER',
        'REFRESH MATERIALIZED VIEW'
    ) EXECUTE FUNCTION {home}.asyncguard_ddl()"""
_TRANSITIONS = {
    "insert": "REFERENCING NEW TABLE new_rows",
    "update": "REFERENCING OLD TABLE old_rows NEW TABLE new_rows",
    "delete": "REFERENCING OLD TABLE old_rows",
    "truncate": "",
}
_OUR_FUNCTIONS = """
    SELECT quote_ident(nspname) || '.' || quote_ident(proname),
        EXISTS (SELECT FROM pg_trigger WHERE tgfoid = p.oid) OR proname = 'asyncguard_ddl'
    FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
    WHERE proname ~ '^asyncguard_(ddl|write_[0-9a-f]{16})$'"""


def install(connection: Connection) -> None:
    """Only tables whose triggers must change are locked."""
    home = catalog.home(connection) or rows(connection, "SELECT quote_ident(current_schema())")[0][0]
    for statement in _TABLES.format(home=home).split(";"):
        rows(connection, statement)
    _, best = catalog.pinnable(connection)
    tables, has_changed = [each for each in catalog.relations(connection) if each.is_ours], False
    for columns in {tuple(best[table.root]) for table in tables}:
        rows(connection, _write_function(home, columns))
    for table in tables:
        if table.installed() != (arguments := [table.root_name, *best[table.root]]):
            _put_triggers(connection, home, table.quoted, arguments)
            has_changed = True
    for name, is_used in rows(connection, _OUR_FUNCTIONS):
        if not is_used:
            rows(connection, f"DROP FUNCTION {name}()")
    _watch_ddl(connection, home)
    if has_changed:  # What is stored has the tags of the former pins, or was not watched.
        rows(connection, f"INSERT INTO {home}.asyncguard_outbox VALUES (gen_random_uuid(), now(), '[]')")


def uninstall(connection: Connection) -> None:
    for name, _ in sorted(rows(connection, _OUR_FUNCTIONS), key=lambda row: "asyncguard_ddl" not in row[0]):
        rows(connection, f"DROP FUNCTION {name}() CASCADE")  # with its triggers
    if home := catalog.home(connection):
        rows(connection, f"DROP TABLE IF EXISTS {home}.asyncguard_outbox, {home}.asyncguard_followers")


def _put_triggers(connection: Connection, home: str, table: str, arguments: list[str]) -> None:
    call = f"{home}.{_function_name(tuple(arguments[1:]))}({', '.join(map(_text, arguments))})"
    for verb in VERBS:
        rows(connection, f"DROP TRIGGER IF EXISTS asyncguard_{verb} ON {table}")
        rows(
            connection,
            f"CREATE TRIGGER asyncguard_{verb} AFTER {verb} ON {table} {_TRANSITIONS[verb]}"
            f" FOR EACH STATEMENT EXECUTE FUNCTION {call}",
        )
        # Also under `session_replication_role = replica`, which restores and bulk loaders set.
        rows(connection, f"ALTER TABLE {table} ENABLE ALWAYS TRIGGER asyncguard_{verb}")


def _watch_ddl(connection: Connection, home: str) -> None:
    """`ALTER ... USING` and a refresh fire no trigger of a table. Only a superuser may add one for them."""
    if rows(connection, "SELECT current_setting('is_superuser')::boolean")[0][0]:
        rows(connection, _function(home, "asyncguard_ddl", "event_trigger", _DESCRIBE_DDL))
        rows(connection, "DROP EVENT TRIGGER IF EXISTS asyncguard_ddl")
        rows(connection, _DDL.format(home=home))


def _function_name(columns: tuple[str, ...]) -> str:
    """Tables with the same pins share one. It is not generic, as dynamic SQL would be planned each time."""
    return "asyncguard_write_" + blake2b(repr(columns).encode(), digest_size=8).hexdigest()


def _write_function(home: str, columns: tuple[str, ...]) -> str:
    names = ['r."{}"'.format(column.replace('"', '""')) for column in columns]
    gained = (
        f"CASE WHEN EXISTS (SELECT {name} FROM new_rows r EXCEPT SELECT {name} FROM old_rows r)"
        f" THEN {_text(column)} END"
        for name, column in zip(names, columns, strict=True)
    )
    describe = _DESCRIBE_WRITE.format(
        pins=f"ARRAY[{', '.join(f'left({name}::text, {LONGEST_VALUE})' for name in names)}]::text[]",
        columns=f"ARRAY[{', '.join(map(_text, columns))}]::text[]",
        gained=", ".join(gained),
        too_many=_MOST_ROWS + 1,
    )
    return _function(home, _function_name(columns), "trigger", describe)


def _function(home: str, name: str, returns: str, describe: str) -> str:
    return _FUNCTION.format(
        home=home,
        name=name,
        returns=returns,
        result="NULL" if returns == "trigger" else "",
        describe=describe,
        listener=_text(LISTENER),
        listener_length=len(LISTENER),
        notice=NOTICE,
        outbox_text=_text(f"{home}.asyncguard_outbox"),
        most=_MOST_IN_THE_OUTBOX,
    )


def _text(value: str) -> str:
    """A literal that means the same under any setting, and cannot end the function's body."""
    return "E'{}'".format(value.replace("\\", "\\\\").replace("'", "''").replace("$", "\\x24"))
