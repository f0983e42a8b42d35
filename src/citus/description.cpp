#include "description.hpp"

#include <charconv>
#include <sstream>

#include "pg_trickle/analyze/dependencies.hpp"
#include "pg_trickle/catalog/definition_writer.hpp"
#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/pg/cache.hpp"
#include "pg_trickle/pg/confinement.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::citus {
namespace {

// On a shard, Citus adds the shard's number.
constexpr std::string_view kTriggerName = "pgtrickle_definition";
constexpr const char* kTriggerFunction = "distributed_definition";
constexpr std::string_view kOrderArgument = "order=";
constexpr std::string_view kShardsArgument = "shards=";
constexpr std::array kOrderNames{"keep", "properties", "query", "query and fill", "refresh", "repair"};

struct StoredTrigger {
  Oid oid;
  std::string name;
  std::vector<std::string> arguments{};
};

std::optional<StoredTrigger> find_trigger(Oid table) {
  std::optional<StoredTrigger> found;
  pg::scan(
      TriggerRelationId, TriggerRelidNameIndexId, {table}, nullptr, [&](Relation triggers, HeapTuple row) {
        const auto* trigger = pg::form<FormData_pg_trigger>(row);
        const std::string name = NameStr(trigger->tgname);
        if (!name.starts_with(kTriggerName) || PG(get_func_namespace(trigger->tgfoid)) != pg::store_schema())
          return;
        found = {trigger->oid, name};
        const Datum arguments = pg::field_of(triggers, row, Anum_pg_trigger_tgargs).value_or(0);
        const bytea* bytes = PG(DatumGetByteaPP(arguments));
        for (const char* next = VARDATA_ANY(bytes); std::ssize(found->arguments) < trigger->tgnargs;)
          next += found->arguments.emplace_back(next).size() + 1;
      });
  return found;
}

// Each argument is name=value. A property that is lacking has its default.
void read_argument(const std::string& argument, Description& description) {
  const std::string name = argument.substr(0, argument.find('='));
  const std::string value = argument.substr(std::min(name.size() + 1, argument.size()));
  catalog::Definition& definition = description.definition;
  if (name == "query") description.query = value;
  if (name == "partial") description.partial = value == "true";
  if (name == "view") description.view = value;
  if (name == "whole_view") description.whole_view = value;
  if (name == "schedule") definition.schedule = value;
  if (name == "progressive") definition.progressive = value == "true";
  if (name == "suspended") definition.suspended = value == "true";
  for (const auto mode : {catalog::Mode::Differential, catalog::Mode::Full, catalog::Mode::Immediate}) {
    if (name == "refresh_mode" && value == catalog::mode_name(mode)) definition.mode = mode;
  }
  // A table's owner can write the trigger, and pinned settings are applied without a check of privileges.
  if (name == "search_path" || std::ranges::count(pg::kPinnedSettings, name) > 0)
    definition.pinned_settings.emplace_back(name, value);
}

std::shared_ptr<const Description> read_description(Oid table) {
  const auto trigger = find_trigger(table);
  if (!trigger) return nullptr;
  auto description = std::make_shared<Description>(Description{{.table = table, .schedule = "calculated"}});
  for (const std::string& argument : trigger->arguments) read_argument(argument, *description);
  if (const std::string& name = trigger->name; name.size() > kTriggerName.size())
    std::from_chars(&name[kTriggerName.size() + 1], name.data() + name.size(), description->shard.emplace());
  return description;
}

// InvalidOid if it is a part of none.
Oid whole_of(Oid catalog, Oid part) {
  for (const auto& need : pg::needs_of(catalog, part)) {
    if (need.refclassid == RelationRelationId && need.deptype == DEPENDENCY_INTERNAL) return need.refobjid;
  }
  return InvalidOid;
}

// Dropping the part then drops the table, or is refused.
void make_part_of(Oid table, const ObjectAddress& part) {
  if (whole_of(part.classId, part.objectId) != InvalidOid) return;
  const ObjectAddress whole{RelationRelationId, table, 0};
  PG(recordDependencyOn(&part, &whole, DEPENDENCY_INTERNAL));
  PG(CommandCounterIncrement());
}

void release(Oid catalog, Oid part) {
  PG(deleteDependencyRecordsForClass(catalog, part, RelationRelationId, DEPENDENCY_INTERNAL));
  PG(CommandCounterIncrement());
}

Oid named_view(Oid table, std::string Description::*name) {
  const auto description = description_of(table);
  const Oid view = description && !description->shard ? pg::store_relation((*description).*name) : InvalidOid;
  return PG(get_rel_relkind(view)) == RELKIND_VIEW ? view : InvalidOid;
}

Oid own_view(Oid table, std::string Description::*name) {
  const Oid view = named_view(table, name);
  return view != InvalidOid && whole_of(RelationRelationId, view) == table ? view : InvalidOid;
}

}  // namespace

std::shared_ptr<const Description> description_of(Oid table) {
  static pg::Cache<Oid, std::shared_ptr<const Description>> cache;
  if (table < FirstNormalObjectId) return nullptr;
  return cache.get(table, [&](pg::Watch& watch) {
    watch.relation(table);
    return read_description(table);
  });
}

std::optional<catalog::Definition> find_distributed(Oid table) {
  const auto description = description_of(table);
  if (!description || description->shard || has_lost_query(table)) return std::nullopt;
  catalog::Definition definition = description->definition;
  definition.query_view = view_of(table);
  return definition;
}

bool has_lost_query(Oid table) {
  const auto description = description_of(table);
  // A worker is given a table's triggers before it is told how the table is distributed.
  return description && !description->shard && view_of(table) == InvalidOid &&
         !analyze::is_distributed(table) && (!is_installed() || is_coordinator());
}

void forget_description(Oid table) {
  const auto trigger = has_lost_query(table) ? find_trigger(table) : std::nullopt;
  if (!trigger) return;
  const ObjectAddress address{TriggerRelationId, trigger->oid, 0};
  PG(performDeletion(&address, DROP_RESTRICT, PERFORM_DELETION_INTERNAL));
  PG(CommandCounterIncrement());
}

bool is_partial(Oid table) {
  const auto description = description_of(table);
  return description && description->partial && !description->shard;
}

bool awaits_distribution(Oid table) {
  return view_of(table) != InvalidOid && !analyze::is_distributed(table);
}

void require_coordinator(Oid table) {
  if (awaits_distribution(table)) {
    throw pg::Error(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                    fmt::format("stream table {} is no longer distributed", pg::relation_name(table)),
                    "It was loaded from a dump.", kDistributeAgain);
  }
  if (view_of(table) != InvalidOid) return;
  throw pg::Error(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                  fmt::format("cannot manage distributed stream table {} here", pg::relation_name(table)),
                  "This is not the coordinator on which it was created.",
                  is_installed() && !is_coordinator() ? "Connect to the coordinator." : kCreateAgain);
}

std::string users_table(Oid table) {
  const Oid reader = catalog::stream_table_of(table);
  return pg::relation_name(reader != InvalidOid ? reader : table);
}

void refuse_for_reader(const std::string& change, Oid reader, const std::string& relation) {
  const std::string name = users_table(reader);
  throw pg::Error(
      ERRCODE_FEATURE_NOT_SUPPORTED, "cannot " + change, fmt::format("Stream table {} {}.", name, relation),
      fmt::format("Save the result of pgtrickle.get_stream_table_def({}), drop that table, make the change, "
                  "and run what you saved.",
                  pg::quote_text(name)));
}

std::vector<Oid> described_tables() {
  std::set<Oid> tables;
  if (pg::store_schema() == InvalidOid) return {};
  for (const auto& use : pg::dependants_of(ProcedureRelationId, pg::store_function(kTriggerFunction))) {
    if (use.classid != TriggerRelationId) continue;
    for (const auto& trigger :
         pg::forms<FormData_pg_trigger>(TriggerRelationId, TriggerOidIndexId, {use.objid})) {
      if (description_of(trigger.tgrelid)) tables.insert(trigger.tgrelid);
    }
  }
  return {tables.begin(), tables.end()};
}

std::vector<catalog::Definition> distributed_tables() {
  std::vector<catalog::Definition> definitions;
  for (const Oid table : described_tables()) {
    const auto definition = find_distributed(table);
    if (definition && definition->query_view != InvalidOid) definitions.push_back(*definition);
  }
  return definitions;
}

std::vector<RangeVar*> tables_named(Node* parsed) {
  std::vector<RangeVar*> names;
  pg::walk_raw(parsed, [&](Node* node) {
    // The rest name WITH queries.
    if (IsA(node, RangeVar) && castNode(RangeVar, node)->schemaname != nullptr)
      names.push_back(castNode(RangeVar, node));
  });
  return names;
}

RawStmt* parsed_query(const Description& description) {
  const pg::LocalSettings settings;
  settings.set("standard_conforming_strings", "on");
  const auto statements = pg::items<RawStmt>(PG(raw_parser(description.query.c_str(), RAW_PARSE_DEFAULT)));
  if (statements.size() == 1 && IsA(statements[0]->stmt, SelectStmt)) return statements[0];
  throw pg::Error(ERRCODE_INVALID_OBJECT_DEFINITION,
                  fmt::format("trigger {} on {} holds no query", kTriggerName,
                              pg::relation_name(description.definition.table)));
}

std::vector<Oid> named_sources(const Description& description) {
  std::vector<Oid> sources;
  for (const RangeVar* name : tables_named(parsed_query(description)->stmt))
    sources.push_back(PG(get_relname_relid(name->relname, get_namespace_oid(name->schemaname, true))));
  return sources;
}

void send(const Description& description, Order order) {
  const catalog::Definition& definition = description.definition;
  std::vector<std::string> arguments{"query=" + description.query,
                                     fmt::format("partial={}", description.partial),
                                     "view=" + description.view,
                                     "whole_view=" + description.whole_view,
                                     "schedule=" + definition.schedule,
                                     fmt::format("refresh_mode={}", catalog::mode_name(definition.mode)),
                                     fmt::format("progressive={}", definition.progressive),
                                     fmt::format("suspended={}", definition.suspended)};
  for (const auto& [name, value] : definition.pinned_settings)
    arguments.push_back(fmt::format("{}={}", name, value));
  std::string shards(kShardsArgument);
  for (const Shard& shard : shards_of(definition.table, named_sources(description)))
    shards += shard.text() + ",";
  arguments.push_back(shards);
  arguments.push_back(fmt::format("{}{}", kOrderArgument, kOrderNames.at(static_cast<size_t>(order))));
  std::ranges::transform(arguments, arguments.begin(), pg::quote_text);
  const OnAllNodes scope;
  pg::execute(fmt::format(
      "CREATE OR REPLACE TRIGGER {} BEFORE INSERT OR UPDATE OR DELETE ON {} EXECUTE FUNCTION {}.{}({})",
      kTriggerName, pg::relation_name(definition.table), pg::kStoreSchema, kTriggerFunction,
      fmt::join(arguments, ", ")));
  PG(CommandCounterIncrement());
  if (const auto trigger = find_trigger(definition.table))
    make_part_of(definition.table, {TriggerRelationId, trigger->oid, 0});
}

bool is_description(const CreateTrigStmt& statement) {
  return std::string_view(statement.trigname).starts_with(kTriggerName);
}

Message take_message(CreateTrigStmt& statement) {
  const auto take = [&](std::string_view name) -> std::string {
    const std::string_view last = statement.args != NIL ? strVal(llast(statement.args)) : "";
    if (!last.starts_with(name)) return "";
    statement.args = PG(list_delete_last(statement.args));
    return std::string(last.substr(name.size()));
  };
  const std::string order = take(kOrderArgument);
  if (order.empty()) return {};
  const auto* found = std::ranges::find(kOrderNames, order);
  if (found == kOrderNames.end()) {
    throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED,
                    fmt::format("this node does not know the order \"{}\"", order), "",
                    "Install the same version of pg_trickle on every node.");
  }
  Message message{static_cast<Order>(found - kOrderNames.begin())};
  std::istringstream shards(take(kShardsArgument));
  for (std::string shard; std::getline(shards, shard, ',');)
    message.shards.push_back(Shard::from_text(shard));
  return message;
}

bool is_stored(Oid table, const CreateTrigStmt& statement) {
  const auto trigger = find_trigger(table);
  return trigger && std::ranges::equal(trigger->arguments, pg::items<String>(statement.args), {}, {},
                                       [](const String* argument) { return std::string(argument->sval); });
}

Oid view_of(Oid table) { return own_view(table, &Description::view); }

Oid whole_view_of(Oid table) { return own_view(table, &Description::whole_view); }

std::string store_view(Oid table, Query* query, Oid old) {
  if (old != InvalidOid) {
    release(RelationRelationId, old);
    pg::execute_as_store_owner("DROP VIEW " + pg::relation_name(old));
  }
  const Oid view = catalog::create_query_view(table, query);
  make_part_of(table, {RelationRelationId, view, 0});
  return PG(get_rel_name(view));
}

void release_parts(Oid table) {
  for (const Oid view : {view_of(table), whole_view_of(table)}) {
    if (view != InvalidOid) release(RelationRelationId, view);
  }
  if (const auto trigger = find_trigger(table)) release(TriggerRelationId, trigger->oid);
}

void reclaim_parts(Oid table) {
  if (!is_installed() || !PG(superuser())) return;
  for (const auto name : {&Description::view, &Description::whole_view}) {
    const Oid view = named_view(table, name);
    if (view < FirstNormalObjectId || catalog::stream_table_of(view) != InvalidOid ||
        PG(getExtensionOfObject(RelationRelationId, view)) != InvalidOid)
      continue;
    make_part_of(table, {RelationRelationId, view, 0});
  }
  if (const auto trigger = find_trigger(table); trigger && view_of(table) != InvalidOid)
    make_part_of(table, {TriggerRelationId, trigger->oid, 0});
}

}  // namespace pg_trickle::citus
