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
  const char* kind;
  const char* schema;
  const char* table;
  bool (*lists)(const std::function<Datum(const char*)>& column, Oid relid);
};

constexpr std::array<Registry, 2> kRegistries{
    {{"the distributed table ", "pg_catalog", "pg_dist_partition",
      [](const std::function<Datum(const char*)>& column, Oid relid) {
        return DatumGetObjectId(column("logicalrelid")) == relid;
      }},
     {"the hypertable ", "_timescaledb_catalog", "hypertable",
      [](const std::function<Datum(const char*)>& column, Oid relid) {
        const Datum schema = column("schema_name");
        const Datum name = column("table_name");
        return schema != 0 && name != 0 &&
               PG(get_relname_relid(NameStr(*DatumGetName(name)),
                                    get_namespace_oid(NameStr(*DatumGetName(schema)), true))) == relid;
      }}}};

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
    return is_listed(table, kRegistries.front());
  });
}

delta::Reason why_uncapturable(const std::vector<Oid>& members) {
  for (const Registry& registry : kRegistries) {
    if (!members.empty() && is_listed(members.front(), registry))
      return {registry.kind + pg::relation_name(members.front())};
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
