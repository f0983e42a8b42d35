-- For pgbench, with -s for the warehouses. Each client keeps to one.
\set warehouse 1 + :client_id % :scale
SELECT transact(:warehouse);
