// Creates, changes and refreshes distributed stream tables, on the coordinator and as the calling user.
#include "cluster.hpp"
#include "description.hpp"
#include "own_writes.hpp"
#include "partials.hpp"
#include "pg_trickle/analyze/dependencies.hpp"
#include "pg_trickle/api/ddl/columns.hpp"
#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/api/lifecycle/define.hpp"
#include "pg_trickle/catalog/definition_writer.hpp"
#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/refresh/row_security.hpp"
#include "verdict.hpp"

namespace pg_trickle::citus {
namespace {

using catalog::Definition;
using fmt::format;

// The shards would say the same, each under its own name.
void check_sources(Query* query) {
  for (const Oid source : pg::relations_in(pg::node(query))) {
    if (PG(pg_class_aclcheck(source, GetUserId(), ACL_TRIGGER)) == ACLCHECK_OK) continue;
    throw pg::Error(
        ERRCODE_INSUFFICIENT_PRIVILEGE, "permission denied for table " + pg::relation_name(source),
        "A stream table needs the TRIGGER privilege on its sources, to capture their changes.",
        format("GRANT TRIGGER ON {} TO {};", pg::relation_name(source), pg::role_name(GetUserId())));
  }
}

// Citus copies an object to the nodes as it is created, so not one that is older than Citus.
void check_objects(Oid view) {
  for (const auto& row : ask_catalogs(format(
           R"(SELECT pg_describe_object(refclassid, refobjid, 0),
                     CASE refclassid WHEN 'pg_proc'::regclass THEN refobjid::regprocedure END
              FROM pg_rewrite JOIN pg_depend used ON (classid, objid) = ('pg_rewrite'::regclass, pg_rewrite.oid)
              WHERE ev_class = {} AND refobjid >= {}
                AND refclassid IN ('pg_proc'::regclass, 'pg_type'::regclass, 'pg_collation'::regclass)
                AND (refclassid, refobjid) NOT IN (SELECT classid, objid FROM pg_dist_object)
                AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid) = (used.refclassid, used.refobjid)
                                                        AND deptype IN ('e', 'i')))",
           view, FirstNormalObjectId))) {
    throw pg::Error(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                    format("Citus has not copied {} to the other nodes", row[0]),
                    "Each node runs the query for its shards.",
                    row[1].empty()
                        ? "Drop it and create it again, so that Citus does."
                        : format("SELECT create_distributed_function({});", pg::quote_text(row[1])));
  }
}

// A table on the coordinator is refreshed as its owner, and Citus lets no role read the shards that another
// has changed in the same transaction. So whatever is done to the shards for such a reader is done as its
// owner.
void as_owner_of(Oid reader, const std::function<void()>& work) {
  std::optional<pg::RunAs> owner;
  if (const Oid role = pg::relation_owner(reader); role != InvalidOid && role != GetUserId())
    owner.emplace(role, catalog::settings_to_pin().front().second);
  work();
}

void send_query(Description description, Query* query, bool fill) {
  const Oid table = description.definition.table;
  check_sources(query);
  description.query = printed_for_nodes(query);
  description.definition.pinned_settings = catalog::settings_to_pin();
  description.view = store_view(table, query, view_of(table));
  for (const Oid source : pg::relations_in(pg::node(query))) {
    const bool is_reference =
        distribution_of(source).value_or(Distribution{}).kind == Distribution::Reference;
    join_own_writes(table, is_reference ? std::vector{source} : reference_tables_behind(source));
  }
  description.definition.query_view = pg::store_relation(description.view);
  check_objects(description.definition.query_view);
  const OnAllNodes scope;
  refresh::protect_rows(description.definition, pg::execute_for_user);
  send(description, fill ? Order::TakeQueryAndFill : Order::TakeQuery);
}

void distribute(const std::string& table, const Verdict& verdict) {
  // Citus would open a connection for each shard, and keep to it. It refuses to do otherwise late in a
  // transaction, but only for the sake of foreign keys, and the table has none.
  const pg::LocalSettings settings;
  settings.set("citus.multi_shard_modify_mode", "sequential")
      .set("citus.enforce_foreign_key_restrictions", "off");
  pg::execute(
      format("SELECT pg_catalog.create_distributed_table({}::pg_catalog.regclass, {}::pg_catalog.text, "
             "colocate_with => {}::pg_catalog.text)",
             pg::quote_text(table), pg::quote_text(verdict.column),
             pg::quote_text(pg::relation_name(verdict.anchor))));
}

// With `whole`, it holds the partial aggregates of that query, and is read only through the user's table.
Oid create_distributed(RangeVar* name, const Verdict& verdict, Definition wanted, bool fill,
                       Query* whole = nullptr) {
  wanted.table = api::create_table(name, verdict.query);
  Description description{wanted, "", whole != nullptr};
  if (whole != nullptr) pg::revoke_all(wanted.table);
  // Citus would otherwise move none of the shards beside it without blocking their writers.
  api::ensure_replica_identity(wanted.table);
  distribute(pg::relation_name(wanted.table), verdict);
  if (whole != nullptr) description.whole_view = store_view(wanted.table, whole, InvalidOid);
  send_query(description, verdict.query, fill);
  return wanted.table;
}

// With the tables upstream that have come from the same dump.
void distribute_again(Oid table) {
  PG(check_stack_depth());
  if (!awaits_distribution(table)) return;
  api::require_owner(table);
  Description description = *description_of(table);
  Query* query = api::stored_query(view_of(table));
  for (const Oid source : pg::relations_in(pg::node(query))) distribute_again(source);
  const Oid whole = whole_view_of(table);
  const Verdict verdict =
      judge(whole != InvalidOid ? api::stored_query(whole) : query, description.definition);
  if (verdict.kind != (description.partial ? Verdict::Partial : Verdict::Distributed)) {
    throw pg::Error(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        format("cannot distribute stream table {}, because {}", pg::relation_name(table),
               verdict.obstacle.empty() ? "none of its sources is distributed" : verdict.obstacle),
        "", "Distribute its sources as they were, or else drop it and create it again.");
  }
  const OnAllNodes scope;
  pg::execute("TRUNCATE " + pg::relation_name(table));
  distribute(pg::relation_name(table), verdict);
  send(description, Order::TakeQueryAndFill);
}

// The shards are kept, with what users have attached to them, so the new query must fit them.
void require_same_shape(const Description& description, Query* query) {
  const Oid table = description.definition.table;
  const Verdict verdict = judge(query, description.definition);
  const Distribution own = distribution_of(table).value_or(Distribution{});
  std::string problem;
  if (description.partial) {
    problem = "It holds the partial aggregates of another stream table.";
  } else if (verdict.kind != Verdict::Distributed) {
    problem = format("It could not be distributed, because {}.",
                     verdict.obstacle.empty() ? "it would read no distributed table" : verdict.obstacle);
  } else if (api::columns_of(query) != api::columns_of(table)) {
    problem = "Its columns would change.";
  } else if (PG(get_attnum(table, verdict.column.c_str())) != own.column ||
             distribution_of(verdict.anchor).value_or(Distribution{}).colocation != own.colocation) {
    problem = "It would be distributed in another way.";
  } else {
    return;
  }
  throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED,
                  format("cannot give distributed stream table {} that query", pg::relation_name(table)),
                  problem, kCreateAgain);
}

bool give_order(Oid table, Order order) {
  if (!find_distributed(table)) return false;
  require_coordinator(table);
  api::require_owner(table);
  api::lock_against_refreshes(table);
  const auto description = description_of(table);
  if (!description)
    throw pg::Error(ERRCODE_UNDEFINED_TABLE, "the stream table was dropped while its refresh waited");
  join_own_writes(table, reference_tables_behind(table));
  send(*description, order);
  return true;
}

// Only stream tables are walked through, and none twice.
void refresh_upstream(const Definition& reader, std::set<Oid>& seen) {
  // In the order in which a new query takes them: the reader, and then the partial aggregates that it drops.
  if (combines_partials(reader)) api::lock_against_refreshes(reader.table);
  for (const Oid table : catalog::tables_read(catalog::find_definition(reader.table).value_or(reader))) {
    if (!seen.insert(table).second || !api::owns(table)) continue;
    const auto distributed = find_distributed(table);
    if (distributed && !distributed->suspended && distributed->query_view != InvalidOid)
      as_owner_of(reader.table, [&] {
        if (api::owns(table)) give_order(table, Order::Refresh);
      });
    if (const auto local = catalog::find_definition(table); local && !local->suspended)
      refresh_upstream(*local, seen);
  }
}

std::vector<Oid> partials_tied_to(Oid table) {
  std::vector<Oid> tied;
  for (const auto& use : pg::dependants_of(RelationRelationId, table)) {
    if (use.classid == RelationRelationId && use.deptype == DEPENDENCY_AUTO && is_partial(use.objid))
      tied.push_back(use.objid);
  }
  return tied;
}

// Citus takes every table there for one of the tenant's, and could no longer undistribute the schema.
void check_not_a_tenant(Oid schema) {
  if (!is_installed() ||
      ask_catalogs(format("SELECT FROM pg_dist_schema WHERE schemaid = {}", schema)).empty())
    return;
  throw pg::Error(
      ERRCODE_FEATURE_NOT_SUPPORTED,
      "cannot create a stream table in distributed schema " + pg::quote_name(PG(get_namespace_name(schema))),
      "Citus keeps all the tables of such a schema as single shards on one node.",
      "Create it in another schema.");
}

void notice_obstacle(const std::string& table, const std::string& obstacle, const std::string& hint) {
  pg::notice(format("{} is not distributed, because {}", table, obstacle), "", hint);
}

}  // namespace

bool create(RangeVar* name, Query* query, const Definition& wanted, bool fill) {
  check_not_a_tenant(PG(RangeVarGetCreationNamespace(name)));
  const Verdict verdict = judge(query, wanted);
  if (verdict.kind != Verdict::Distributed) return false;
  api::check_properties(wanted);
  create_distributed(name, verdict, wanted, fill);
  return true;
}

bool redefine(const Definition& old, const Definition& wanted, Query* query, bool fill) {
  const auto stored = description_of(old.table);
  if (!stored || stored->shard) return false;
  require_coordinator(old.table);
  if (!wanted.frozen_where.empty()) {
    throw pg::Error(
        ERRCODE_FEATURE_NOT_SUPPORTED,
        format("distributed stream table {} cannot have frozen rows", pg::relation_name(old.table)),
        "They would not follow a shard that moves.",
        "Drop it, and create it again with frozen_where. It will then be kept on the coordinator.");
  }
  if (stored->partial && wanted.mode != old.mode) {
    throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED,
                    format("cannot change the refresh_mode of {}", pg::relation_name(old.table)),
                    "It holds the partial aggregates of another stream table.", "Alter that table instead.");
  }
  Description description = *stored;
  description.definition = wanted;
  if (query != nullptr && printed_for_nodes(query) != stored->query) {
    require_same_shape(description, query);
    send_query(description, query, fill);
  } else {
    join_own_writes(old.table, reference_tables_behind(old.table));
    send(description, Order::TakeProperties);
  }
  return true;
}

bool refresh(Oid table) {
  if (give_order(table, Order::Refresh)) return true;
  std::set<Oid> seen;
  if (const auto definition = is_installed() ? catalog::find_definition(table) : std::nullopt)
    refresh_upstream(*definition, seen);
  return false;
}

bool repair(Oid table) {
  if (const auto reader = catalog::find_definition(table); reader && combines_partials(*reader)) {
    as_owner_of(table, [&] { repair(catalog::tables_read(*reader)[0]); });
    settle_partials(table);
  }
  if (!awaits_distribution(table)) return give_order(table, Order::Repair);
  distribute_again(table);
  return true;
}

// The partial aggregates are IMMEDIATE whatever their reader is. A split gives a shard's stored rows to any
// one of its children, so these must not be added up with the others' before all have been rebuilt.
Query* through_partials(Oid schema, const std::string& name, Query* query, const Definition& wanted) {
  if (query == nullptr || description_of(wanted.table)) return query;
  const Verdict verdict = judge(query, wanted);
  const std::string table = pg::qualified_name(schema, name);
  if (verdict.kind == Verdict::Recomputed)
    notice_obstacle(table, verdict.obstacle,
                    "The manual's page \"More than one machine\" says which queries are.");
  if (verdict.kind == Verdict::Distributed)
    notice_obstacle(table, "it exists on the coordinator", kCreateAgain);
  if (verdict.kind != Verdict::Partial) return query;
  for (const Oid partials : partials_tied_to(wanted.table)) {
    if (printed_for_nodes(api::stored_query(whole_view_of(partials))) == printed_for_nodes(query))
      return Partials(query).combining_query(partials);
  }
  RangeVar* partial_name = PG(makeRangeVar(
      get_namespace_name(schema), ChooseRelationName(name.c_str(), nullptr, "partials", schema, false), -1));
  const Definition properties{
      .schedule = wanted.schedule, .mode = catalog::Mode::Immediate, .suspended = wanted.suspended};
  Oid partials = InvalidOid;
  as_owner_of(wanted.table,
              [&] { partials = create_distributed(partial_name, verdict, properties, true, query); });
  return Partials(query).combining_query(partials);
}

void settle_partials(Oid table) {
  if (!is_installed()) return;
  const auto definition = catalog::find_definition(table);
  const std::vector<Oid> read = definition ? catalog::tables_read(*definition) : std::vector<Oid>{};
  for (const Oid partials : partials_tied_to(table)) {
    if (std::ranges::count(read, partials) > 0) continue;
    as_owner_of(definition ? table : InvalidOid,
                [&] { pg::execute("DROP TABLE " + pg::relation_name(partials)); });
  }
  for (const Oid partials : read) {
    if (!definition || !is_partial(partials)) continue;
    // A user's own query may read them too.
    if (catalog::stream_table_of(partials) == InvalidOid) catalog::tie_to_table(partials, table);
    if (catalog::stream_table_of(partials) != table) continue;
    if (const Oid owner = pg::relation_owner(table); owner != pg::relation_owner(partials)) {
      const OnAllNodes scope;
      pg::execute(format("ALTER TABLE {} OWNER TO {}", pg::relation_name(partials), pg::role_name(owner)));
    }
    Description description = *description_of(partials);
    auto properties = std::tie(description.definition.schedule, description.definition.suspended);
    if (properties == std::tie(definition->schedule, definition->suspended)) continue;
    require_coordinator(partials);
    properties = std::tie(definition->schedule, definition->suspended);
    send(description, Order::TakeProperties);
  }
}

bool combines_partials(const Definition& definition) {
  const std::vector<Oid> read = is_loaded() ? catalog::tables_read(definition) : std::vector<Oid>{};
  return read.size() == 1 && is_partial(read[0]);
}

Oid view_of_given_query(const Definition& definition) {
  if (definition.query_view == InvalidOid) require_coordinator(definition.table);
  const std::vector<Oid> partials = partials_tied_to(definition.table);
  return partials.empty() ? definition.query_view : whole_view_of(partials[0]);
}

void check_rewrite(const Definition& wanted, Query* query) {
  if (!wanted.rewrite) return;
  for (const Oid source :
       query != nullptr ? pg::relations_in(pg::node(query)) : catalog::tables_read(wanted)) {
    if (!analyze::is_distributed(source)) continue;
    throw pg::Error(
        ERRCODE_FEATURE_NOT_SUPPORTED,
        format("no stream table can answer other queries of {}", pg::relation_name(source)),
        "Citus plans the queries of its tables, and sends them to the shards.",
        "Create an IMMEDIATE stream table with rewrite => false, and have the application read that.");
  }
}

void check_conversion(Oid view) {
  if (!is_installed() ||
      ask_catalogs(
          format("SELECT FROM pg_dist_object WHERE classid = 'pg_class'::regclass AND objid = {}", view))
          .empty())
    return;
  throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED, "cannot convert " + pg::relation_name(view),
                  "Citus has copied the view to the other nodes.",
                  "Create a stream table with its query, and have the view select from that.");
}

}  // namespace pg_trickle::citus
