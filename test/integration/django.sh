#!/usr/bin/env bash
# The manual's recipe for Django, as it is printed: migrations both ways, a test database, and fixtures.
# shellcheck source=test/integration/common.sh
source "$(dirname "$0")/common.sh"

page=$(realpath "$(dirname "$0")/../../docs/frameworks.md")
mkdir -p "$PGHOST/site/shop/migrations"
cd "$PGHOST/site"
touch shop/__init__.py shop/migrations/__init__.py
# The system's Python is the one that has Debian's packages.
manage() { PYTHONPATH=. /usr/bin/python3 -m django "$@" --settings=settings --verbosity=0; }

cat >settings.py <<'PYTHON'
SECRET_KEY = "unused"
INSTALLED_APPS = ["shop"]
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres"}}
PYTHON
cat >shop/models.py <<'PYTHON'
from django.db import models

class Order(models.Model):
    customer = models.TextField()
    cents = models.IntegerField()

PYTHON
cat >shop/tests.py <<'PYTHON'
from django.db import connection
from django.test import TestCase
from shop.models import Order, Total

class Totals(TestCase):
    def test_follow_orders(self):
        Order.objects.bulk_create([Order(customer="ada", cents=30), Order(customer="ada", cents=5_000_000_000)])
        connection.cursor().execute("SELECT pgtrickle.refresh_stream_table('totals')")
        self.assertEqual(Total.objects.get(pk="ada").total, 5_000_000_030)
PYTHON

manage makemigrations shop
{ echo 'from django.db import migrations' && examples python "$page" 1; } >shop/migrations/0002_totals.py
examples python "$page" 2 >>shop/models.py
sed -i 's/cents = models.IntegerField/cents = models.BigIntegerField/' shop/models.py
manage makemigrations shop
manage migrate
expect bigint sql "SELECT atttypid::regtype FROM pg_attribute WHERE attrelid = 'totals'::regclass AND attname = 'total'"
manage test shop --noinput

sql "SELECT pgtrickle.alter_stream_table('totals', schedule => 'manual'); SELECT pgtrickle.refresh_stream_table('totals');
     INSERT INTO shop_order (customer, cents) VALUES ('bob', 7)" >/dev/null
manage dumpdata --exclude shop.Total --output orders.json
sql "UPDATE shop_order SET cents = 8"
manage loaddata orders.json
expect_delta totals "SELECT 'bob', 7"

manage migrate shop zero
expect 0 sql 'SELECT count(*) FROM pgtrickle.pgt_stream_tables'
echo "Django: migrations, test databases and fixtures work"
