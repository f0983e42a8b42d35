// What users have attached to a relation: indexes, constraints, grants, comments, and options for storage
// and statistics.
#include "pg_trickle/api/ddl/columns.hpp"

#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"

namespace pg_trickle::api {
namespace {

constexpr const char* kAttachments = R"(
WITH rel AS (SELECT oid::regclass AS name, * FROM pg_class WHERE oid = {0}),
indexes AS (SELECT indexrelid::regclass AS index, relname, reltablespace, indisclustered, indisreplident
            FROM pg_index JOIN pg_class ON oid = indexrelid
            WHERE indrelid = {0} AND indisvalid AND relname !~ '^pgtrickle_.*_query.*_[0-9a-f]+$'),
columns AS (SELECT * FROM pg_attribute WHERE attrelid = {0} AND attnum > 0 AND NOT attisdropped),
statistics AS (SELECT format('STATISTICS %s.%I', stxnamespace::regnamespace, stxname) AS object, *
               FROM pg_statistic_ext WHERE stxrelid = {0}),
constraints AS (SELECT * FROM pg_constraint WHERE conrelid = {0} AND contype IN ('p', 'u', 'x', 'c', 'f')),
column_options(attname, clause) AS (
  SELECT attname, 'SET NOT NULL' FROM columns WHERE attnotnull
  UNION ALL SELECT attname, 'SET DEFAULT ' || pg_get_expr(adbin, adrelid)
  FROM columns JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
  UNION ALL SELECT attname, 'SET STATISTICS ' || attstattarget FROM columns WHERE attstattarget >= 0
  UNION ALL SELECT attname, format('SET (%I = %L)', option_name, option_value)
  FROM columns, pg_options_to_table(attoptions) WHERE starts_with(option_name, 'n_distinct')
  UNION ALL SELECT attname, 'SET COMPRESSION ' || CASE attcompression WHEN 'l' THEN 'lz4' ELSE 'pglz' END
  FROM columns WHERE attcompression <> ''
  UNION ALL SELECT attname, 'SET STORAGE ' || CASE attstorage WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL'
                                                              WHEN 'm' THEN 'MAIN' ELSE 'EXTENDED' END
  FROM columns JOIN pg_type ON oid = atttypid WHERE attstorage <> typstorage),
alterations(step, clause) AS (
  SELECT 1, format('SET TABLESPACE %I', spcname) FROM rel JOIN pg_tablespace t ON t.oid = reltablespace
  UNION ALL SELECT 1, format('ALTER %I %s', attname, clause) FROM column_options
  UNION ALL SELECT 2, format('SET (%s%I = %L)', CASE c.relkind WHEN 't' THEN 'toast.' END, option_name, option_value)
  FROM rel JOIN pg_class c ON c.oid IN (rel.oid, rel.reltoastrelid), pg_options_to_table(c.reloptions)
  UNION ALL SELECT CASE contype WHEN 'f' THEN 4 ELSE 3 END, format('ADD CONSTRAINT %I %s', conname, pg_get_constraintdef(oid))
  FROM constraints
  UNION ALL SELECT 4, format('REPLICA IDENTITY USING INDEX %I', relname) FROM indexes WHERE indisreplident
  UNION ALL SELECT 4, format('CLUSTER ON %I', relname) FROM indexes WHERE indisclustered),
comments(object, comment) AS (
  SELECT 'TABLE ' || name, obj_description(oid, 'pg_class') FROM rel
  UNION ALL SELECT format('COLUMN %s.%I', name, attname), col_description(oid, attnum) FROM rel, columns
  UNION ALL SELECT 'INDEX ' || index, obj_description(index, 'pg_class') FROM indexes
  UNION ALL SELECT format('CONSTRAINT %I ON %s', conname, name), obj_description(c.oid, 'pg_constraint')
  FROM rel, constraints c
  UNION ALL SELECT object, obj_description(oid, 'pg_statistic_ext') FROM statistics),
definitions(step, statement) AS (
  SELECT step, format('ALTER TABLE %s %s', name, clause) FROM rel, alterations
  UNION ALL SELECT 3, pg_get_indexdef(index) FROM indexes
  WHERE NOT EXISTS (SELECT FROM constraints WHERE conindid = index AND contype <> 'f')
  UNION ALL SELECT 3, pg_get_statisticsobjdef(oid) FROM statistics
  UNION ALL SELECT 4, format('ALTER INDEX %s SET TABLESPACE %I', index, spcname)
  FROM indexes JOIN pg_tablespace ON oid = reltablespace
  UNION ALL SELECT 4, format('ALTER INDEX %s ALTER %s SET STATISTICS %s', index, attnum, attstattarget)
  FROM indexes JOIN pg_attribute ON attrelid = index WHERE attstattarget >= 0
  UNION ALL SELECT 4, format('ALTER %s SET STATISTICS %s', object, stxstattarget) FROM statistics WHERE stxstattarget >= 0
  UNION ALL SELECT 5, format('COMMENT ON %s IS %L', object, comment) FROM comments WHERE comment IS NOT NULL
  UNION ALL SELECT 5, format('ALTER %s OWNER TO %s', object, stxowner::regrole) FROM statistics),
grants AS (SELECT '' AS of, a.* FROM rel, aclexplode(relacl) WITH ORDINALITY a
           UNION ALL SELECT format('(%I)', attname), a.* FROM columns, aclexplode(attacl) WITH ORDINALITY a)
SELECT statement, 0::oid, step, 0 FROM definitions
UNION ALL SELECT format('GRANT %s %s ON %s TO %s %s', privilege_type, of, name,
                        CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
                        CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END),
                 CASE grantor WHEN relowner THEN 0::oid ELSE grantor END, CASE of WHEN '' THEN 6 ELSE 7 END, ordinality
FROM rel, grants WHERE grantee <> relowner
ORDER BY 3, 4)";

// Reading a constant can run a domain's check, which is the owner's code.
Node* parse_as_owner(Oid table, const std::string& sql) {
  const pg::RunAs owner(pg::relation_owner(table));
  return pg::call([&] {
    Node* statement = linitial_node(RawStmt, raw_parser(sql.c_str(), RAW_PARSE_DEFAULT))->stmt;
    if (IsA(statement, IndexStmt))
      return pg::node(transformIndexStmt(table, castNode(IndexStmt, statement), sql.c_str()));
    if (IsA(statement, CreateStatsStmt))
      return pg::node(transformStatsStmt(table, castNode(CreateStatsStmt, statement), sql.c_str()));
    return statement;
  });
}

void set_for_restoring(const pg::LocalSettings& settings) {
  // What was anywhere else is moved there by a statement of its own.
  pg::print_exactly(settings.set("default_tablespace", ""));
}

}  // namespace

void Attachment::restore(Oid table, Oid role) const {
  const pg::LocalSettings settings;
  set_for_restoring(settings);
  pg::execute_internal(grantor != InvalidOid ? grantor : role, statement, parse_as_owner(table, statement));
}

void Attachment::copy_to(Oid table) const {
  const pg::LocalSettings settings;
  set_for_restoring(settings);
  Node* parsed = parse_as_owner(table, statement);
  if (!IsA(parsed, IndexStmt) && !IsA(parsed, AlterTableStmt)) return;
  RangeVar* name = IsA(parsed, IndexStmt) ? castNode(IndexStmt, parsed)->relation
                                          : castNode(AlterTableStmt, parsed)->relation;
  name->schemaname = PG(get_namespace_name(get_rel_namespace(table)));
  pg::execute_internal(pg::relation_owner(table), statement, parsed);
}

std::vector<Attachment> attachments(Oid relid) {
  const pg::RunAs owner(pg::relation_owner(relid));
  const pg::LocalSettings settings;
  pg::print_exactly(settings);
  std::vector<Attachment> found;
  for (const auto& row : pg::select_latest(fmt::format(fmt::runtime(kAttachments), relid)))
    found.push_back({row[0], static_cast<Oid>(std::stoul(row[1]))});
  return found;
}

}  // namespace pg_trickle::api
