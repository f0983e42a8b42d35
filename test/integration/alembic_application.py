"""The application of alembic.sh. It follows docs/frameworks.md."""

import sys

import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.operations import Operations

models = sa.MetaData()
sa.Table(
    "orders",
    models,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("buyer", sa.String(40), nullable=False),
    sa.Column("cents", sa.BigInteger),
)


def define_stream_tables(connection, customer):
    define = sa.text("SELECT pgtrickle.create_or_replace_stream_table(:name, :query, 'manual', 'DIFFERENTIAL')")
    totals = f"SELECT {customer} AS customer, sum(cents) AS total FROM orders GROUP BY 1"
    connection.execute(sa.text("CREATE EXTENSION IF NOT EXISTS pg_trickle"))
    connection.execute(define, {"name": "totals", "query": totals})
    connection.execute(define, {"name": "largest", "query": "SELECT max(total) FROM totals"})


def migrate(connection):
    op = Operations(MigrationContext.configure(connection))
    op.create_table(
        "orders",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("customer", sa.String(10), nullable=False),
        sa.Column("cents", sa.Integer),
    )
    op.execute("INSERT INTO orders (customer, cents) VALUES ('ada', 30), ('ada', 12)")
    define_stream_tables(connection, "customer")
    op.create_primary_key("totals_pkey", "totals", ["customer"])
    op.alter_column("orders", "cents", type_=sa.BigInteger)
    op.alter_column("orders", "customer", type_=sa.String(40), new_column_name="buyer")


def autogenerate(connection):
    listed = connection.execute(sa.text("SELECT pgt_schema, pgt_name FROM pgtrickle.pgt_stream_tables"))
    stream_tables = {tuple(row) for row in listed}

    def include_name(name, type_, parents):
        if type_ == "schema":
            return name not in ("pgtrickle", "pgtrickle_store")
        return type_ != "table" or (parents["schema_name"] or "public", name) not in stream_tables

    options = {"include_name": include_name, "include_schemas": True, "compare_type": True}
    print(compare_metadata(MigrationContext.configure(connection, opts=options), models))


def create_all(connection):
    models.create_all(connection)
    define_stream_tables(connection, "buyer")


if __name__ == "__main__":
    with sa.create_engine("postgresql://").begin() as transaction:
        {"migrate": migrate, "autogenerate": autogenerate, "create_all": create_all}[sys.argv[1]](transaction)
