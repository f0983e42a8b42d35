#include "cluster.hpp"

#include <sstream>

#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::citus {
namespace {

std::vector<Shard> shards_where(const std::string& condition, const std::vector<Oid>& sources) {
  std::vector<Shard> shards;
  for (const auto& row : ask_catalogs(fmt::format(
           R"(SELECT concat_ws(' ', own.shardid, own.shardminvalue, own.shardmaxvalue,
                               string_agg(other.shardid::text, ' ' ORDER BY place))
              FROM pg_dist_shard own
              LEFT JOIN (unnest('{{{}}}'::oid[]) WITH ORDINALITY sources(source, place)
                         JOIN pg_dist_shard other ON other.logicalrelid = source)
                ON other.shardminvalue IS NULL
                OR (other.shardminvalue, other.shardmaxvalue) = (own.shardminvalue, own.shardmaxvalue)
              WHERE {} GROUP BY own.shardid, own.shardminvalue, own.shardmaxvalue)",
           fmt::join(sources, ","), condition)))
    shards.push_back(Shard::from_text(row[0]));
  return shards;
}

}  // namespace

bool is_loaded() { return PG(GetConfigOption("citus.version", true, false)) != nullptr; }

bool is_installed() {
  return is_loaded() && PG(get_relname_relid("pg_dist_partition", PG_CATALOG_NAMESPACE)) != InvalidOid;
}

bool is_coordinator() {
  return is_installed() && !ask_catalogs("SELECT FROM pg_dist_local_group WHERE groupid = 0").empty();
}

pg::TextRows ask_catalogs(const std::string& sql) {
  const pg::RunAs caller(GetUserId());
  // For a catalog without a cache this is a new snapshot, which even a parallel query may take.
  const pg::UseSnapshot latest(PG(GetCatalogSnapshot(TriggerRelationId)));
  return pg::select(sql);
}

OnAllNodes::OnAllNodes() {
  settings_.set("citus.enable_unsafe_triggers", "on").set("citus.enable_ddl_propagation", "on");
  settings_.set("citus.max_adaptive_executor_pool_size", "1");
}

std::optional<Distribution> distribution_of(Oid table) {
  const pg::TextRows rows = ask_catalogs(
      fmt::format("SELECT partmethod::text || repmodel::text, colocationid, "
                  "CASE WHEN partkey IS NOT NULL THEN column_to_column_name(logicalrelid, partkey) END "
                  "FROM pg_dist_partition WHERE logicalrelid = '{}'::regclass",
                  table));
  if (rows.empty()) return std::nullopt;
  const std::vector<std::string>& row = rows[0];
  // By hash with one copy of each shard, and not at all with a copy on every node.
  const auto kind = row[0] == "hs"   ? Distribution::Hash
                    : row[0] == "nt" ? Distribution::Reference
                                     : Distribution::Other;
  return Distribution{kind, std::stoi(row[1]), PG(get_attnum(table, row[2].c_str()))};
}

std::string Shard::text() const {
  return fmt::format("{} {} {} {}", id, lowest, highest, fmt::join(beside, " "));
}

Shard Shard::from_text(const std::string& text) {
  Shard shard{};
  std::istringstream numbers(text);
  numbers >> shard.id >> shard.lowest >> shard.highest;
  for (int64 other = 0; numbers >> other;) shard.beside.push_back(other);
  return shard;
}

std::vector<Shard> shards_of(Oid table, const std::vector<Oid>& sources) {
  return shards_where(fmt::format("own.logicalrelid = '{}'::regclass", table), sources);
}

std::optional<Shard> find_shard(int64 id, const std::vector<Oid>& sources) {
  const std::vector<Shard> found = shards_where(fmt::format("own.shardid = {}", id), sources);
  return found.empty() ? std::nullopt : std::optional(found[0]);
}

bool is_shard(Oid relation) {
  return relation != InvalidOid &&
         ask_catalogs(fmt::format("SELECT relation_is_a_known_shard('{}')", relation))[0][0] == "t";
}

bool is_placed_here(int64 shard) {
  return !ask_catalogs(
              fmt::format(
                  "SELECT FROM pg_dist_placement JOIN pg_dist_local_group USING (groupid) WHERE shardid = {}",
                  shard))
              .empty();
}

std::string name_of_shard(Oid table, int64 shard) {
  return pg::parse_name(ask_catalogs(fmt::format("SELECT shard_name('{}', {})", table, shard))[0][0])
      ->relname;
}

bool can_find_value_in_shard(Oid type) {
  return std::ranges::count(std::array<Oid, 6>{INT2OID, INT4OID, INT8OID, TEXTOID, VARCHAROID, UUIDOID},
                            type) > 0;
}

std::string value_in_shard(const Shard& shard, Oid type, int32 typmod) {
  const std::string candidates =
      fmt::format("SELECT {}(generate_series(1, {})::text)::{} AS value", type == UUIDOID ? "md5" : "",
                  PG_INT16_MAX, pg::type_name(type, typmod));
  return ask_catalogs(
      fmt::format("SELECT coalesce((SELECT value FROM ({0}) candidates WHERE worker_hash(value) BETWEEN {1} "
                  "AND {2} LIMIT 1), "
                  "({0} LIMIT 1))",
                  candidates, shard.lowest, shard.highest))[0][0];
}

}  // namespace pg_trickle::citus
