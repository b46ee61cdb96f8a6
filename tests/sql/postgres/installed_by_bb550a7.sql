-- What `install` of bb550a7 ran, as a superuser, on the table `users` of app.py.
CREATE TABLE public.asyncguard_outbox (
        id uuid PRIMARY KEY DEFAULT gen_random_uuid(), due timestamptz NOT NULL DEFAULT clock_timestamp(),
        report text NOT NULL DEFAULT '[]', done text[] NOT NULL DEFAULT '{}');
CREATE TABLE public.asyncguard_followers (name text PRIMARY KEY, seen timestamptz NOT NULL);
CREATE OR REPLACE FUNCTION public.asyncguard_write_8d558b890f21d393() RETURNS trigger LANGUAGE plpgsql
    SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = 0 AS E'
    DECLARE
        report text := ''[]'';
        olds text[];
        news text[];
        gained text[];
        row_id uuid := gen_random_uuid();
        is_heard boolean := right(current_setting(''application_name''), 13) = E'' [asyncguard]'';
    BEGIN
        
        BEGIN
            IF TG_OP = ''UPDATE'' THEN
                SELECT ARRAY(SELECT ARRAY[CASE WHEN r."id" IS NOT NULL THEN left(concat(r."id"), 200) END, CASE WHEN r."name" IS NOT NULL THEN left(concat(r."name"), 200) END] FROM old_rows r LIMIT 201), ARRAY(SELECT ARRAY[CASE WHEN r."id" IS NOT NULL THEN left(concat(r."id"), 200) END, CASE WHEN r."name" IS NOT NULL THEN left(concat(r."name"), 200) END] FROM new_rows r LIMIT 201) INTO olds, news;
            ELSIF TG_OP = ''INSERT'' THEN
                news := ARRAY(SELECT ARRAY[CASE WHEN r."id" IS NOT NULL THEN left(concat(r."id"), 200) END, CASE WHEN r."name" IS NOT NULL THEN left(concat(r."name"), 200) END] FROM new_rows r LIMIT 201);
            ELSIF TG_OP = ''DELETE'' THEN
                olds := ARRAY(SELECT ARRAY[CASE WHEN r."id" IS NOT NULL THEN left(concat(r."id"), 200) END, CASE WHEN r."name" IS NOT NULL THEN left(concat(r."name"), 200) END] FROM old_rows r LIMIT 201);
            END IF;
            IF array_length(coalesce(news, olds), 1) < 201 THEN
                report := json_build_array(TG_ARGV[0], ARRAY[E''id'', E''name'']::text[], olds, news);
            ELSIF coalesce(news, olds) = ''{}'' THEN
                RETURN NULL;
            ELSE
                IF TG_OP = ''UPDATE'' THEN
                    gained := array_remove(ARRAY[CASE WHEN EXISTS (SELECT r."id" FROM new_rows r EXCEPT SELECT r."id" FROM old_rows r) THEN E''id'' END, CASE WHEN EXISTS (SELECT r."name" FROM new_rows r EXCEPT SELECT r."name" FROM old_rows r) THEN E''name'' END]::text[], NULL);
                ELSE
                    gained := CASE WHEN TG_OP = ''INSERT'' THEN ARRAY[E''id'', E''name'']::text[] ELSE ''{}'' END;
                END IF;
                report := json_build_array(TG_ARGV[0], gained);
            END IF;
        EXCEPTION WHEN OTHERS THEN report := json_build_array(TG_ARGV[0], ARRAY[E''id'', E''name'']::text[]);
        END;
        IF is_heard THEN
            RAISE INFO USING ERRCODE = ''AG001'', MESSAGE = row_id || report;
        END IF;
        BEGIN
            LOCK public.asyncguard_outbox IN ROW EXCLUSIVE MODE;
        EXCEPTION WHEN undefined_table OR invalid_schema_name THEN RETURN NULL;
        END;
        -- Outside any EXCEPTION block, where each insert would use up a subtransaction''s id.
        -- A writer that hears of its write gets time to invalidate by itself.
        INSERT INTO public.asyncguard_outbox VALUES (
            row_id, clock_timestamp() + CASE WHEN is_heard THEN interval ''0.5 s'' ELSE ''0'' END, report
        );
        IF row_id::text LIKE ''00%'' THEN
            
            BEGIN
                IF (CASE current_setting(''transaction_isolation'') WHEN ''serializable''
                    THEN pg_stat_get_live_tuples(E''public.asyncguard_outbox''::regclass) > 4 * 5000
                    ELSE pg_relation_size(E''public.asyncguard_outbox'') > 100 * 5000 END
                ) THEN
                    WITH gone AS (
                        DELETE FROM public.asyncguard_outbox WHERE id IN (
                            SELECT id FROM public.asyncguard_outbox
                            WHERE due < (SELECT due FROM public.asyncguard_outbox ORDER BY due DESC OFFSET 5000 LIMIT 1)
                            FOR UPDATE SKIP LOCKED
                        ) RETURNING done
                    )
                    INSERT INTO public.asyncguard_outbox (done) SELECT ARRAY(
                        SELECT name FROM gone, unnest(done) name
                        GROUP BY name HAVING count(*) = (SELECT count(*) FROM gone)
                    ) WHERE EXISTS (SELECT FROM gone);
                END IF;
            EXCEPTION WHEN OTHERS THEN NULL;
            END;
        END IF;
        RETURN NULL;
    END ';
REVOKE ALL ON FUNCTION public.asyncguard_write_8d558b890f21d393() FROM PUBLIC;
CREATE TRIGGER asyncguard_insert AFTER insert ON public.users REFERENCING NEW TABLE new_rows FOR EACH STATEMENT EXECUTE FUNCTION public.asyncguard_write_8d558b890f21d393(E'users', E'id', E'name');
ALTER TABLE public.users ENABLE ALWAYS TRIGGER asyncguard_insert;
CREATE TRIGGER asyncguard_update AFTER update ON public.users REFERENCING OLD TABLE old_rows NEW TABLE new_rows FOR EACH STATEMENT EXECUTE FUNCTION public.asyncguard_write_8d558b890f21d393(E'users', E'id', E'name');
ALTER TABLE public.users ENABLE ALWAYS TRIGGER asyncguard_update;
CREATE TRIGGER asyncguard_delete AFTER delete ON public.users REFERENCING OLD TABLE old_rows FOR EACH STATEMENT EXECUTE FUNCTION public.asyncguard_write_8d558b890f21d393(E'users', E'id', E'name');
ALTER TABLE public.users ENABLE ALWAYS TRIGGER asyncguard_delete;
CREATE TRIGGER asyncguard_truncate AFTER truncate ON public.users  FOR EACH STATEMENT EXECUTE FUNCTION public.asyncguard_write_8d558b890f21d393(E'users', E'id', E'name');
ALTER TABLE public.users ENABLE ALWAYS TRIGGER asyncguard_truncate;
CREATE OR REPLACE FUNCTION public.asyncguard_ddl() RETURNS event_trigger LANGUAGE plpgsql
    SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = 0 AS E'
    DECLARE
        report text := ''[]'';
        olds text[];
        news text[];
        gained text[];
        row_id uuid := gen_random_uuid();
        is_heard boolean := right(current_setting(''application_name''), 13) = E'' [asyncguard]'';
    BEGIN
        
        IF TG_EVENT = ''sql_drop'' THEN
            PERFORM FROM pg_event_trigger_dropped_objects() WHERE NOT is_temporary AND original;
        ELSE
            PERFORM FROM pg_event_trigger_ddl_commands() WHERE schema_name IS DISTINCT FROM ''pg_temp''
                AND (TG_TAG <> ''CREATE TABLE'' OR objid IN (SELECT inhrelid FROM pg_inherits));
        END IF;
        IF NOT FOUND THEN
            RETURN;
        END IF;
        IF is_heard THEN
            RAISE INFO USING ERRCODE = ''AG001'', MESSAGE = row_id || report;
        END IF;
        BEGIN
            LOCK public.asyncguard_outbox IN ROW EXCLUSIVE MODE;
        EXCEPTION WHEN undefined_table OR invalid_schema_name THEN RETURN ;
        END;
        -- Outside any EXCEPTION block, where each insert would use up a subtransaction''s id.
        -- A writer that hears of its write gets time to invalidate by itself.
        INSERT INTO public.asyncguard_outbox VALUES (
            row_id, clock_timestamp() + CASE WHEN is_heard THEN interval ''0.5 s'' ELSE ''0'' END, report
        );
        IF row_id::text LIKE ''00%'' THEN
            
            BEGIN
                IF (CASE current_setting(''transaction_isolation'') WHEN ''serializable''
                    THEN pg_stat_get_live_tuples(E''public.asyncguard_outbox''::regclass) > 4 * 5000
                    ELSE pg_relation_size(E''public.asyncguard_outbox'') > 100 * 5000 END
                ) THEN
                    WITH gone AS (
                        DELETE FROM public.asyncguard_outbox WHERE id IN (
                            SELECT id FROM public.asyncguard_outbox
                            WHERE due < (SELECT due FROM public.asyncguard_outbox ORDER BY due DESC OFFSET 5000 LIMIT 1)
                            FOR UPDATE SKIP LOCKED
                        ) RETURNING done
                    )
                    INSERT INTO public.asyncguard_outbox (done) SELECT ARRAY(
                        SELECT name FROM gone, unnest(done) name
                        GROUP BY name HAVING count(*) = (SELECT count(*) FROM gone)
                    ) WHERE EXISTS (SELECT FROM gone);
                END IF;
            EXCEPTION WHEN OTHERS THEN NULL;
            END;
        END IF;
        RETURN ;
    END ';
REVOKE ALL ON FUNCTION public.asyncguard_ddl() FROM PUBLIC;
CREATE EVENT TRIGGER asyncguard_ddl_command_end ON ddl_command_end WHEN TAG IN (
        'ALTER FUNCTION', 'ALTER POLICY', 'ALTER SCHEMA', 'ALTER TABLE', 'ALTER TYPE', 'ALTER VIEW',
        'CREATE FUNCTION', 'CREATE POLICY', 'CREATE TABLE', 'CREATE VIEW', 'REFRESH MATERIALIZED VIEW') EXECUTE FUNCTION public.asyncguard_ddl();
ALTER EVENT TRIGGER asyncguard_ddl_command_end ENABLE ALWAYS;
CREATE EVENT TRIGGER asyncguard_sql_drop ON sql_drop WHEN TAG IN ('DROP MATERIALIZED VIEW', 'DROP POLICY', 'DROP SCHEMA', 'DROP TABLE', 'DROP TRIGGER') EXECUTE FUNCTION public.asyncguard_ddl();
ALTER EVENT TRIGGER asyncguard_sql_drop ENABLE ALWAYS;
INSERT INTO public.asyncguard_outbox DEFAULT VALUES;
