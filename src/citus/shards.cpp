#include "shards.hpp"

#include "cluster.hpp"
#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/api/lifecycle/define.hpp"
#include "pg_trickle/maintenance/at_commit.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::citus {
namespace {

using catalog::Definition;
using fmt::format;

void put_value_of_shard(Query* query, const Shard& shard) {
  TargetEntry* key = linitial_node(TargetEntry, query->targetList);
  const Oid type = PG(exprType(pg::node(key->expr)));
  const int32 typmod = PG(exprTypmod(pg::node(key->expr)));
  const std::string value = value_in_shard(shard, type, typmod);
  Oid input = InvalidOid;
  Oid parameter = InvalidOid;
  PG(getTypeInputInfo(type, &input, &parameter));
  key->expr = &PG(makeConst(type, typmod, exprCollation(pg::node(key->expr)), get_typlen(type),
                            OidInputFunctionCall(input, pstrdup(value.c_str()), parameter, typmod), false,
                            get_typbyval(type)))
                   ->xpr;
}

// Defines as the owner would have, had they created the shard's stream table themselves.
void as_creator(const Description& shard, const std::function<void()>& define) {
  const pg::RunAs owner(pg::relation_owner(shard.definition.table));
  const pg::LocalSettings settings;
  catalog::apply_pinned_settings(shard.definition, settings);
  define();
}

// Capture sees only the stored rows of an upstream shard, which are not yet those of its query.
void adopt_upstream(Query* query);

void adopt(const Description& description, const Shard& shard) {
  Definition definition = description.definition;
  // Making its guard takes this. A weaker lock first would let two adoptions deadlock.
  PG(LockRelationOid(definition.table, ShareRowExclusiveLock));
  if (!awaits_adoption(definition.table)) return;
  Query* query = query_of_shard(description, shard);
  adopt_upstream(query);
  as_creator(description, [&] { api::define(definition, query); });
  api::activate(definition, false);
}

// Citus has committed its move.
void adopt_arrived(const Description& description) {
  adopt(description, find_shard(description.shard.value_or(0), named_sources(description)).value_or(Shard{}));
}

void adopt_upstream(Query* query) {
  PG(check_stack_depth());
  for (const Oid source : pg::relations_in(pg::node(query))) {
    if (awaits_adoption(source)) adopt_arrived(*description_of(source));
  }
}

void take_definition(const Description& description, Query* query, bool fill) {
  const Definition old = api::lock_stream_table(description.definition.table);
  Definition wanted = old;
  wanted.schedule = description.definition.schedule;
  wanted.mode = description.definition.mode;
  wanted.progressive = description.definition.progressive;
  wanted.suspended = description.definition.suspended;
  if (query != nullptr) adopt_upstream(query);
  as_creator(description, [&] { api::redefine(old, wanted, query, fill); });
  catalog::announce_definition(old.table);
}

}  // namespace

Query* query_of_shard(const Description& description, const Shard& shard) {
  const pg::RunAs owner(pg::relation_owner(description.definition.table));
  const pg::LocalSettings settings;
  pg::print_exactly(settings.set("transform_null_equals", "off").set("array_nulls", "on"));
  RawStmt* statement = parsed_query(description);
  const std::vector<RangeVar*> names = tables_named(statement->stmt);
  if (names.size() != shard.beside.size()) {
    throw pg::Error(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        format("a source of {} has no shard beside it", pg::relation_name(description.definition.table)),
        "A distributed stream table must be co-located with its sources.", kCreateAgain);
  }
  for (size_t i = 0; RangeVar * name : names) {
    const std::string beside = name_of_shard(PG(RangeVarGetRelid(name, NoLock, false)), shard.beside[i++]);
    if (name->alias == nullptr) name->alias = PG(makeAlias(name->relname, NIL));
    name->relname = PG(pstrdup(beside.c_str()));
  }
  Query* query = PG(parse_analyze_fixedparams(statement, description.query.c_str(), nullptr, 0, nullptr));
  if (query->commandType != CMD_SELECT || query->targetList == NIL)
    throw pg::Error(ERRCODE_INVALID_OBJECT_DEFINITION, "the query of a shard must be a SELECT with columns");
  api::check_query(query);
  if (description.partial) put_value_of_shard(query, shard);
  return query;
}

bool awaits_adoption(Oid table) {
  const auto description = description_of(table);
  return description && description->shard && !catalog::find_definition(table);
}

std::vector<Oid> shards_awaiting_adoption() {
  std::vector<Oid> shards = is_installed() ? described_tables() : std::vector<Oid>{};
  std::erase_if(shards, [](Oid table) { return !awaits_adoption(table); });
  return shards;
}

void adopt_if_placed(Oid shard) {
  static auto* reported = new std::set<Oid>;
  const auto description = description_of(shard);
  if (!description || !is_placed_here(description->shard.value_or(0))) return;
  const std::string name = pg::relation_name(shard);
  const auto error = pg::query_error_in([&] { pg::in_subtransaction([&] { adopt_arrived(*description); }); });
  if (error && reported->insert(shard).second)
    pg::log(format("pg_trickle cannot adopt shard {}: {}", name, error->what()));
}

void obey(const Description& description, const Message& message) {
  const Oid table = description.definition.table;
  const bool is_new = awaits_adoption(table);
  const auto shard = std::ranges::find(message.shards, description.shard.value_or(0), &Shard::id);
  const Order order = shard != message.shards.end() ? message.order : Order::Keep;
  // The scheduler adopts one that has come with a move or a split.
  if (order == Order::Keep) return is_new ? catalog::announce_definition(table) : void();
  api::require_writable_server();
  maintenance::expect_commit_after_prepare();
  // Every shard would give the same notices, each with the names of other shards.
  const pg::LocalSettings settings;
  settings.set("client_min_messages", "warning");
  if (is_new) adopt(description, *shard);
  if (order == Order::Repair) return api::repair(table);
  if (order == Order::Refresh || (is_new && order == Order::TakeQueryAndFill)) return api::refresh_now(table);
  if (is_new) return;
  take_definition(description, order != Order::TakeProperties ? query_of_shard(description, *shard) : nullptr,
                  order != Order::TakeQuery);
}

// An adopted shard has a guard too, which lets its refreshes through.
PG_TRICKLE_FUNCTION(distributed_definition) {
  if (!CALLED_AS_TRIGGER(fcinfo))
    throw pg::Error(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED,
                    "distributed_definition() is a trigger function");
  const Oid table = RelationGetRelid(reinterpret_cast<TriggerData*>(fcinfo->context)->tg_relation);
  if (!awaits_adoption(table)) return 0;
  throw pg::Error(ERRCODE_WRONG_OBJECT_TYPE, "cannot change stream table " + pg::relation_name(table),
                  "It holds the result of its query.", "Change the tables that the query reads.");
}

}  // namespace pg_trickle::citus
