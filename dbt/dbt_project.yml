name: pg_trickle
config-version: 2
require-dbt-version: [">=1.8.0", "<2.0.0"]
