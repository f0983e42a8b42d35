-- For pgbench, with -s as the schema was loaded.
\set issues :scale * 10000
SELECT transact(:issues);
