"""The source of the triggers' functions, in PL/pgSQL.

They run with the rights of whoever installed them. So they cast no value of a user's table, as its owner
could define the cast.
"""

import json
from collections.abc import Sequence

from asyncguard._sql.schema import LONGEST_VALUE, quoted

NOTICE = "AG001"  # the SQLSTATE of a report
LISTENER = " [asyncguard]"  # ends the `application_name` of a connection that wants them
SILENT_AFTER = 30  # seconds without a follower's heartbeat, after which nothing goes into the outbox

_MOST_ROWS = 200  # that a transaction reports one by one, for each table and verb
_MOST_UPDATES = 10_000  # that it looks at, to tell a filter whether there are new values

# A report is [2, "<JSON in hex>"]. Hex suits every client's encoding, and a release takes any other
# version for "anything may have changed".
_ENVELOPE = """'[2,"' || encode(convert_to({}::text, 'UTF8'), 'hex') || '"]'"""
# In an EXCEPTION block. Whatever keeps the outbox from a writer also changes the database's identity.
_IS_FOLLOWED = f"""
            LOCK asyncguard.outbox IN ROW EXCLUSIVE MODE;
            is_followed := pg_sequence_last_value('asyncguard.heartbeat')
                > date_part('epoch', clock_timestamp()) - {SILENT_AFTER};"""
# Outside that block, where each insert would use up a subtransaction's id. A writer that hears of its write
# gets time to invalidate by itself.
_SEND = f"""
        IF current_setting('application_name') LIKE '%{LISTENER}' THEN
            id := gen_random_uuid();
            RAISE INFO USING ERRCODE = '{NOTICE}', MESSAGE = id || report;
            due := clock_timestamp() + interval '0.5 s';
        END IF;
        IF is_followed THEN
            INSERT INTO asyncguard.outbox VALUES (id, due, report);
        END IF;"""
_VARIABLES = "report text; id uuid; due timestamptz; is_followed boolean;"

# The condition of a row trigger. It counts the rows of a transaction, and says no once the table is sure to
# be reported whole. A condition is parsed anew for each statement, so a call is quicker than the same in
# line. It runs with the writer's rights and path.
COUNT_ROW = f"""
    DECLARE written text := pg_catalog.current_setting($1, true);
    BEGIN
        IF written = '{_MOST_UPDATES + 1}' THEN RETURN false; END IF;
        IF coalesce(written, '') = '' THEN RETURN pg_catalog.set_config($1, '1', true) IS NOT NULL; END IF;
        IF written = '{_MOST_ROWS}' AND $1 NOT LIKE '%update%' THEN written := '{_MOST_UPDATES}'; END IF;
        RETURN pg_catalog.set_config($1, (written::int + 1)::text, true) IS NOT NULL;
    END """
_COMPARE = """
    IF record_image_ne(ROW(OLD.{0}), ROW(NEW.{0})) THEN
        changed := array_append(changed, {1}); OLD.{0} := NEW.{0};
    END IF;"""
_REPORTED_NAME = r"""convert_from(
    substr(tgargs, 1, position(decode('00', 'hex') IN tgargs) - 1), getdatabaseencoding())"""


def for_writes(reported: Sequence[str], columns: Sequence[str]) -> str:
    """Tables that are alike share one. It is not generic, as dynamic SQL would be planned each time.

    A trigger's arguments are the table's name in tags and the reported columns. If one of those has been
    renamed or dropped since, the whole table is reported.
    Each expression that runs is set up anew in each transaction, so the path of one row has few.
    """
    olds, news = _values("OLD", reported), _values("NEW", reported)
    name, listed = "TG_ARGV[0]", f"{literal(json.dumps(reported))}::json"
    compare = "".join(_COMPARE.format(quoted(column), literal(column)) for column in columns)
    return f"""
    DECLARE
        {_VARIABLES} changed text[]; gained text[]; counter text; told text;
    BEGIN
        BEGIN {_IS_FOLLOWED}
            IF TG_LEVEL <> 'ROW' OR current_setting('asyncguard.' || TG_NAME)::int > {_MOST_ROWS} THEN
                counter := 'asyncguard.' || TG_NAME;
                gained := CASE WHEN TG_OP = 'INSERT' OR TG_OP = 'UPDATE'
                    AND (current_setting(counter)::int > {_MOST_UPDATES} OR {olds} IS DISTINCT FROM {news})
                    THEN TG_ARGV[1:] ELSE '{{}}' END;
                told := counter || '_told_' || cardinality(gained);
                IF current_setting(told, true) = 'on' THEN RETURN NULL; END IF;
                told := set_config(told, 'on', true);
                report := {_report(name, "gained")};
            ELSIF TG_OP = 'UPDATE' THEN
                DECLARE
                    olds text[] := {olds};
                BEGIN
                    {compare}
                    -- What still differs is in a column that has been added since.
                    IF record_image_ne(OLD, NEW) THEN changed := NULL;
                    ELSIF changed IS NULL THEN RETURN NULL;
                    END IF;
                    report := {_report(name, listed, "ARRAY[olds]", f"ARRAY[{news}]", "changed")};
                END;
            ELSIF TG_OP = 'INSERT' THEN
                report := {_report(name, listed, "NULL", f"ARRAY[{news}]")};
            ELSE
                report := {_report(name, listed, f"ARRAY[{olds}]")};
            END IF;
        EXCEPTION WHEN OTHERS THEN report := {_report(name, listed)};
        END;
        {_SEND}
        RETURN NULL;
    END """


def for_ddl() -> str:
    """A partition's triggers have the names and arguments of its root's, and so tell whose it is or was."""
    return f"""
    DECLARE
        {_VARIABLES} names text[]; name text;
    BEGIN
        IF current_setting('asyncguard.installing', true) = 'on' THEN RETURN; END IF;
        IF TG_TAG IN ('ALTER SCHEMA', 'ALTER TYPE') THEN
            names := '{{NULL}}';
        ELSIF TG_EVENT = 'sql_drop' THEN
            names := ARRAY(
                WITH dropped AS (SELECT * FROM pg_event_trigger_dropped_objects() WHERE NOT is_temporary)
                SELECT address_names[1] || '.' || address_names[2] FROM dropped
                WHERE object_type ~ '(table|view|function|policy|trigger)$' AND address_names[1] !~ '^pg_'
                UNION SELECT {_REPORTED_NAME} FROM pg_trigger WHERE tgname ~ '^asyncguard_truncate_'
                    AND tgname IN (SELECT address_names[3] FROM dropped WHERE object_type = 'trigger')
            );
        ELSE
            names := ARRAY(
                WITH RECURSIVE commands AS (
                    SELECT * FROM pg_event_trigger_ddl_commands() WHERE schema_name IS DISTINCT FROM 'pg_temp'
                ), family (member) AS (
                    SELECT objid FROM commands WHERE classid = 'pg_class'::regclass
                    UNION SELECT inhparent FROM pg_inherits JOIN family ON inhrelid = member
                )
                SELECT nspname || '.' || relname
                FROM family JOIN pg_class c ON c.oid = member JOIN pg_namespace n ON n.oid = relnamespace
                WHERE relkind IN ('r', 'p', 'v', 'm', 'f')
                UNION SELECT {_REPORTED_NAME} FROM family JOIN pg_trigger ON tgrelid = member
                WHERE tgname ~ '^asyncguard_truncate_'
                UNION SELECT object_identity FROM commands WHERE object_type IN ('function', 'policy')
            );
        END IF;
        FOREACH name IN ARRAY names LOOP
            BEGIN {_IS_FOLLOWED}
                report := {altered("name")};
            EXCEPTION WHEN OTHERS THEN report := '[]';
            END;
            {_SEND}
        END LOOP;
    END """


def altered(name: str) -> str:
    """The report that a relation has changed. `name` is an expression."""
    return _report(name, "json_build_array()", "NULL", "NULL", "NULL", "true")


def literal(value: str) -> str:
    """One that means the same under any setting."""
    return "E'{}'".format(value.replace("\\", "\\\\").replace("'", "''"))


def _report(*fields: str) -> str:
    return _ENVELOPE.format(f"json_build_array({', '.join(fields)})")


def _values(row: str, columns: Sequence[str]) -> str:
    # Under SQL_ASCII, `left` counts bytes.
    value = f"CASE WHEN {{0}} IS NOT NULL THEN left(concat({{0}}), {4 * LONGEST_VALUE}) END"
    return f"ARRAY[{', '.join(value.format(f'{row}.{quoted(name)}') for name in columns)}]::text[]"
