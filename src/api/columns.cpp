// A stream table's columns, and what users attach to them.
#include "pg_trickle/api/define.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/spi.hpp"

namespace pg_trickle::api {
namespace {

using fmt::format;

OutputColumn describe(const char* name, Oid type, int32 typmod, Oid collation) {
  return {pg::quote_name(name), pg::type_name(type, typmod) + pg::collate_clause(type, collation)};
}

constexpr const char* kAttachments = R"(
WITH rel AS (SELECT oid, oid::regclass AS name, relowner, relacl FROM pg_class WHERE oid = {0}),
indexes AS (SELECT indexrelid FROM pg_index JOIN pg_class ON oid = indexrelid
            WHERE indrelid = {0} AND relname !~ '^pgtrickle_.*_query.*_[0-9a-f]+$'),
columns AS (SELECT attname, attnum, attacl FROM pg_attribute WHERE attrelid = {0} AND attnum > 0 AND NOT attisdropped),
grants AS (SELECT '' AS of, a.* FROM rel, aclexplode(relacl) a
           UNION ALL SELECT format('(%I)', attname), a.* FROM columns, aclexplode(attacl) a)
SELECT statement FROM (
  SELECT 1, format('ALTER TABLE %s ADD CONSTRAINT %I %s', name, conname, pg_get_constraintdef(c.oid))
  FROM rel JOIN pg_constraint c ON conrelid = rel.oid AND contype IN ('p', 'u', 'x', 'c')
  UNION ALL SELECT 1, pg_get_indexdef(indexrelid) FROM indexes
  WHERE NOT EXISTS (SELECT FROM pg_constraint WHERE conindid = indexrelid AND conrelid = {0})
  UNION ALL SELECT 2, format('GRANT %s %s ON %s TO %s %s', privilege_type, of, name,
                             CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
                             CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
  FROM rel, grants WHERE grantee <> relowner
  UNION ALL SELECT 2, format('COMMENT ON %s IS %L', object, comment) FROM (
    SELECT 'TABLE ' || name, obj_description(oid, 'pg_class') FROM rel
    UNION ALL SELECT format('COLUMN %s.%I', name, attname), col_description(oid, attnum) FROM rel, columns
    UNION ALL SELECT 'INDEX ' || indexrelid::regclass, obj_description(indexrelid, 'pg_class') FROM indexes
  ) comments(object, comment) WHERE comment IS NOT NULL
) statements(step, statement) ORDER BY step)";

}  // namespace

std::vector<OutputColumn> columns_of(Query* query) {
  std::vector<OutputColumn> columns;
  for (const TargetEntry* entry : pg::items<TargetEntry>(query->targetList)) {
    Node* value = pg::node(entry->expr);
    if (entry->resjunk) continue;
    columns.push_back(
        describe(entry->resname, PG(exprType(value)), PG(exprTypmod(value)), PG(exprCollation(value))));
  }
  return columns;
}

std::vector<OutputColumn> columns_of(Oid relid) {
  const pg::OpenRelation relation(relid, AccessShareLock);
  std::vector<OutputColumn> columns;
  for (int i = 0; i < relation->rd_att->natts; ++i) {
    const auto* column = TupleDescAttr(relation->rd_att, i);
    if (column->attisdropped) continue;
    columns.push_back(
        describe(NameStr(column->attname), column->atttypid, column->atttypmod, column->attcollation));
  }
  return columns;
}

std::vector<std::string> attachments(Oid relid) {
  const pg::RunAs owner(pg::relation_owner(relid));
  std::vector<std::string> statements;
  for (const auto& row : pg::select_latest(format(fmt::runtime(kAttachments), relid)))
    statements.push_back(row[0]);
  return statements;
}

// Columns can only be added at the end, so those after the first new one are dropped and added again.
void reshape(Oid table, const std::vector<OutputColumn>& wanted) {
  const std::vector<OutputColumn> present = columns_of(table);
  if (present == wanted) return;
  const std::vector<std::string> before = attachments(table);
  std::vector<std::string> steps;
  auto next = wanted.begin();
  for (const OutputColumn& column : present) {
    if (next != wanted.end() && *next == column) {
      ++next;
    } else {
      steps.push_back("DROP COLUMN " + column.name);
    }
  }
  for (; next != wanted.end(); ++next) steps.push_back(format("ADD COLUMN {} {}", next->name, next->type));
  const pg::RunAs owner(pg::relation_owner(table));
  pg::execute(format("TRUNCATE {0}; ALTER TABLE {0} {1}", pg::relation_name(table), fmt::join(steps, ", ")));
  const std::vector<std::string> after = attachments(table);
  for (const std::string& statement : before) {
    if (std::ranges::count(after, statement) > 0) continue;
    try {
      pg::in_subtransaction([&] { pg::execute(statement); });
    } catch (const pg::Error& error) {
      // Its column is gone, or now of a type that it does not suit.
      if (ERRCODE_TO_CATEGORY(error.sqlstate()) != ERRCODE_SYNTAX_ERROR_OR_ACCESS_RULE_VIOLATION) throw;
    }
  }
}

}  // namespace pg_trickle::api
