#!/usr/bin/env bash
# The manual's recipe for Drizzle, as it is printed: a custom migration, a typed query, and a push that leaves the table.
# shellcheck source=test/integration/common.sh
source "$(dirname "$0")/common.sh"

root=$(realpath "$(dirname "$0")/../..")
page=$root/docs/frameworks.md
tools=$("$root/scripts/tools-directory.sh")/drizzle
npm install --silent --no-audit --no-fund --prefer-offline --prefix "$tools" drizzle-kit@0.31 drizzle-orm@0.45 pg@8 tsx@4
mkdir "$PGHOST/site"
cd "$PGHOST/site"
ln -s "$tools/node_modules" .
export DATABASE_URL="postgresql://$PGUSER@/$PGDATABASE?host=$PGHOST&port=$PGPORT"
kit() { node_modules/.bin/drizzle-kit "$@" </dev/null; }

{ echo 'import { defineConfig } from "drizzle-kit";' && examples typescript "$page" 2; } >drizzle.config.ts
cat >schema.ts <<TYPESCRIPT
import { bigint, integer, pgTable, pgView, text } from "drizzle-orm/pg-core";
export const orders = pgTable("orders", { customer: text("customer").notNull(), cents: integer("cents") });
$(examples typescript "$page" 1)
TYPESCRIPT
cat >read.ts <<'TYPESCRIPT'
import { drizzle } from "drizzle-orm/node-postgres";
import { totals } from "./schema";
const db = drizzle(process.env.DATABASE_URL!);
db.select().from(totals).then((rows) => { console.log(JSON.stringify(rows)); return db.$client.end(); });
TYPESCRIPT

kit generate >/dev/null
kit generate --custom --name=totals >/dev/null
examples sql "$page" >drizzle/0001_totals.sql
kit migrate >/dev/null
sql "SELECT pgtrickle.alter_stream_table('totals', schedule => 'manual'); INSERT INTO orders VALUES ('ada', 30), ('ada', 12)" >/dev/null
kit push | grep --quiet 'No changes detected'
expect_delta totals "SELECT 'ada', 42"
expect '[{"customer":"ada","total":42}]' node_modules/.bin/tsx read.ts
echo "Drizzle: migrate, push and typed queries work"
