\echo Use "ALTER EXTENSION pg_trickle UPDATE" to load this file. \quit

CREATE OR REPLACE VIEW pgtrickle_store.format AS SELECT 3 AS version;
