"""The source of the functions that the triggers call, in PL/pgSQL."""

from asyncguard._sql.schema import LONGEST_VALUE

NOTICE = "AG001"  # the SQLSTATE of a report
LISTENER = " [asyncguard]"  # ends the `application_name` of a connection that wants them

_MOST_ROWS = 200  # that a statement reports one by one
_MOST_IN_THE_OUTBOX = 5000
_BODY = """
    DECLARE
        report text := '[]';
        olds text[];
        news text[];
        gained text[];
        row_id uuid := gen_random_uuid();
        is_heard boolean := right(current_setting('application_name'), {listener_length}) = {listener};
    BEGIN
        {describe}
        IF is_heard THEN
            RAISE INFO USING ERRCODE = '{notice}', MESSAGE = row_id || report;
        END IF;
        BEGIN
            LOCK {outbox} IN ROW EXCLUSIVE MODE;
        EXCEPTION WHEN undefined_table OR invalid_schema_name THEN RETURN {result};
        END;
        -- Outside any EXCEPTION block, where each insert would use up a subtransaction's id.
        -- A writer that hears of its write gets time to invalidate by itself.
        INSERT INTO {outbox} VALUES (
            row_id, clock_timestamp() + CASE WHEN is_heard THEN interval '0.5 s' ELSE '0' END, report
        );
        IF row_id::text LIKE '00%' THEN
            {trim}
        END IF;
        RETURN {result};
    END """
# The oldest rows give way to one that says "everything", to those followers that lack any of them.
# Serializable writers that read the outbox conflict with each other, so they wait for a true backlog.
_TRIM = """
            BEGIN
                IF (CASE current_setting('transaction_isolation') WHEN 'serializable'
                    THEN pg_stat_get_live_tuples({outbox_text}::regclass) > 4 * {most}
                    ELSE pg_relation_size({outbox_text}) > 100 * {most} END
                ) THEN
                    WITH gone AS (
                        DELETE FROM {outbox} WHERE id IN (
                            SELECT id FROM {outbox}
                            WHERE due < (SELECT due FROM {outbox} ORDER BY due DESC OFFSET {most} LIMIT 1)
                            FOR UPDATE SKIP LOCKED
                        ) RETURNING done
                    )
                    INSERT INTO {outbox} (done) SELECT ARRAY(
                        SELECT name FROM gone, unnest(done) name
                        GROUP BY name HAVING count(*) = (SELECT count(*) FROM gone)
                    ) WHERE EXISTS (SELECT FROM gone);
                END IF;
            EXCEPTION WHEN OTHERS THEN NULL;
            END;"""
_DESCRIBE_TABLE = "report := json_build_array(TG_ARGV[0], {columns});"
# If a column has been renamed or dropped since, the whole table is reported.
_DESCRIBE_ROWS = """
        BEGIN
            IF TG_OP = 'UPDATE' THEN
                SELECT {olds}, {news} INTO olds, news;
            ELSIF TG_OP = 'INSERT' THEN
                news := {news};
            ELSIF TG_OP = 'DELETE' THEN
                olds := {olds};
            END IF;
            IF array_length(coalesce(news, olds), 1) < {too_many} THEN
                report := json_build_array(TG_ARGV[0], {columns}, olds, news);
            ELSIF coalesce(news, olds) = '{{}}' THEN
                RETURN NULL;
            ELSE
                IF TG_OP = 'UPDATE' THEN
                    gained := array_remove(ARRAY[{gained}]::text[], NULL);
                ELSE
                    gained := CASE WHEN TG_OP = 'INSERT' THEN {columns} ELSE '{{}}' END;
                END IF;
                report := json_build_array(TG_ARGV[0], gained);
            END IF;
        EXCEPTION WHEN OTHERS THEN {whole_table}
        END;"""
# A new table matters only as a part of another, and a temporary one not at all.
_DESCRIBE_DDL = """
        IF TG_EVENT = 'sql_drop' THEN
            PERFORM FROM pg_event_trigger_dropped_objects() WHERE NOT is_temporary AND original;
        ELSE
            PERFORM FROM pg_event_trigger_ddl_commands() WHERE schema_name IS DISTINCT FROM 'pg_temp'
                AND (TG_TAG <> 'CREATE TABLE' OR objid IN (SELECT inhrelid FROM pg_inherits));
        END IF;
        IF NOT FOUND THEN
            RETURN;
        END IF;"""


def for_writes(home: str, columns: tuple[str, ...]) -> str:
    """Tables with the same pins share one. It is not generic, as dynamic SQL would be planned each time."""
    listed = f"ARRAY[{', '.join(map(literal, columns))}]::text[]"
    describe = _DESCRIBE_TABLE.format(columns=listed)
    if columns:
        names = ['r."{}"'.format(column.replace('"', '""')) for column in columns]
        # No cast: a table's owner could define one, and it would run with the rights of the installer.
        pins = (
            f"CASE WHEN {name} IS NOT NULL THEN left(concat({name}), {LONGEST_VALUE}) END" for name in names
        )
        gained = (
            f"CASE WHEN EXISTS (SELECT {name} FROM new_rows r EXCEPT SELECT {name} FROM old_rows r)"
            f" THEN {literal(column)} END"
            for name, column in zip(names, columns, strict=True)
        )
        row = f"ARRAY[{', '.join(pins)}]"
        describe = _DESCRIBE_ROWS.format(
            olds=f"ARRAY(SELECT {row} FROM old_rows r LIMIT {_MOST_ROWS + 1})",
            news=f"ARRAY(SELECT {row} FROM new_rows r LIMIT {_MOST_ROWS + 1})",
            columns=listed,
            gained=", ".join(gained),
            too_many=_MOST_ROWS + 1,
            whole_table=describe,
        )
    return _body(home, describe, "NULL")


def for_ddl(home: str) -> str:
    return _body(home, _DESCRIBE_DDL, "")


def literal(value: str) -> str:
    """One that means the same under any setting."""
    return "E'{}'".format(value.replace("\\", "\\\\").replace("'", "''"))


def _body(home: str, describe: str, result: str) -> str:
    outbox = f"{home}.asyncguard_outbox"
    return _BODY.format(
        describe=describe,
        listener=literal(LISTENER),
        listener_length=len(LISTENER),
        notice=NOTICE,
        outbox=outbox,
        result=result,
        trim=_TRIM.format(outbox=outbox, outbox_text=literal(outbox), most=_MOST_IN_THE_OUTBOX),
    )
