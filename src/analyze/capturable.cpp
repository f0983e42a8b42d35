// Whether our triggers would see every write to a table.

#include "pg_trickle/analyze/dependencies.hpp"
#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::analyze {
namespace {

// Where an extension lists the tables whose rows it keeps elsewhere, or moves without firing triggers.
struct Registry {
  const char* schema;
  const char* table;
  bool (*lists)(const std::function<Datum(const char*)>& column, Oid relid);
};

constexpr Registry kDistributed{"pg_catalog", "pg_dist_partition",
                                [](const std::function<Datum(const char*)>& column, Oid relid) {
                                  return DatumGetObjectId(column("logicalrelid")) == relid;
                                }};

constexpr Registry kHypertables{
    "_timescaledb_catalog", "hypertable", [](const std::function<Datum(const char*)>& column, Oid relid) {
      const Datum schema = column("schema_name");
      const Datum name = column("table_name");
      return schema != 0 && name != 0 &&
             PG(get_relname_relid(NameStr(*DatumGetName(name)),
                                  get_namespace_oid(NameStr(*DatumGetName(schema)), true))) == relid;
    }};

bool is_listed(Oid relid, const Registry& registry) {
  const Oid table = PG(get_relname_relid(registry.table, get_namespace_oid(registry.schema, true)));
  // Anyone could have made a table of that name.
  const Oid owner = pg::relation_owner(table);
  if (owner == InvalidOid || !PG(superuser_arg(owner))) return false;
  bool listed = false;
  pg::scan(table, InvalidOid, {}, nullptr, [&](Relation rows, HeapTuple row) {
    const auto column = [&](const char* name) {
      bool null = false;
      return PG(SPI_getbinval(row, rows->rd_att, SPI_fnumber(rows->rd_att, name), &null));
    };
    listed = listed || registry.lists(column, relid);
  });
  return listed;
}

std::string kind_if_uncapturable(Oid relid) {
  const pg::CatalogRow<FormData_pg_class> table(RELOID, relid);
  if (!table || table->relkind == RELKIND_PARTITIONED_TABLE) return "";
  if (is_builtin(relid) || table->relnamespace == pg::store_schema()) return "the system table ";
  // TimescaleDB's catalogs, and the tables of compressed rows.
  if (const char* schema = PG(get_namespace_name(table->relnamespace));
      schema != nullptr && std::string_view(schema).starts_with("_timescaledb_"))
    return "TimescaleDB's table ";
  if (table->relkind == RELKIND_FOREIGN_TABLE) return "the foreign table ";
  if (table->relkind == RELKIND_MATVIEW) return "the materialized view ";
  if (table->relkind != RELKIND_RELATION) return "the sequence ";
  const bool heap = pg::CatalogRow<FormData_pg_am>(AMOID, table->relam)->amhandler == F_HEAP_TABLEAM_HANDLER;
  return heap ? "" : "the access method of ";
}

}  // namespace

bool is_distributed(Oid table) {
  static pg::Cache<Oid, bool> cache;
  return cache.get(table, [&](pg::Watch& watch) {
    watch.relation(table);
    return is_listed(table, kDistributed);
  });
}

bool is_hypertable(Oid table) { return is_listed(table, kHypertables); }

delta::Reason why_uncapturable(const std::vector<Oid>& members) {
  if (members.empty()) return {};
  if (is_listed(members.front(), kDistributed))
    return {"the distributed table " + pg::relation_name(members.front())};
  // A chunk inherits from its hypertable. Its compressed rows are changed without a trigger.
  for (const Oid table : pg::with_ancestors(members.front())) {
    if (is_hypertable(table)) return {"the hypertable " + pg::relation_name(table)};
  }
  for (const Oid member : members) {
    if (const std::string kind = kind_if_uncapturable(member); !kind.empty())
      return {kind + pg::relation_name(member), PG(get_rel_relkind(member)) == RELKIND_MATVIEW
                                                    ? delta::Reason::MaterializedView
                                                    : delta::Reason::Other};
  }
  return {};
}

}  // namespace pg_trickle::analyze
