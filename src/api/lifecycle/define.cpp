#include "pg_trickle/api/lifecycle/define.hpp"

#include "pg_trickle/api/ddl/columns.hpp"
#include "pg_trickle/api/ddl/statements.hpp"
#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/api/lifecycle/new_query.hpp"
#include "pg_trickle/api/monitoring/monitoring.hpp"
#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/catalog/definition_writer.hpp"
#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/frozen/definition.hpp"
#include "pg_trickle/maintenance/at_commit.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/storage.hpp"
#include "pg_trickle/refresh/consent.hpp"
#include "pg_trickle/refresh/reconcile.hpp"
#include "pg_trickle/refresh/refresh.hpp"

namespace pg_trickle::api {
namespace {

using catalog::Definition;
using fmt::format;

void check_plan(const refresh::Compiled& compiled, bool converting) {
  if (const Oid source = compiled.analysis.lacks_trigger_privilege) {
    throw pg::Error(
        ERRCODE_INSUFFICIENT_PRIVILEGE, "permission denied for table " + pg::relation_name(source),
        "A stream table needs the TRIGGER privilege on its sources, to capture their changes.",
        format("GRANT TRIGGER ON {} TO {};", pg::relation_name(source), pg::role_name(compiled.owner)));
  }
  const catalog::Mode mode = compiled.definition.mode;
  for (const delta::Stage& stage : compiled.plan().stages) {
    if (!stage.is_recomputed() || mode == catalog::Mode::Auto || mode == catalog::Mode::Full) continue;
    // Its turn may come next.
    if (converting && mode == catalog::Mode::Immediate && stage.why.kind == delta::Reason::MaterializedView)
      continue;
    throw pg::Error(
        ERRCODE_FEATURE_NOT_SUPPORTED,
        format("stream table {} cannot be refreshed differentially because of {}",
               pg::relation_name(compiled.definition.table), stage.why.words),
        "",
        compiled.definition.rewrite
            ? "Such a table cannot answer other queries. Accelerate a subquery that does without that."
            : "Use refresh_mode 'AUTO', which recomputes only the part that needs it.");
  }
}

void notice_publications(const refresh::Compiled& compiled) {
  if (PG(GetAllTablesPublications()) == NIL) return;
  pg::notice("this database publishes all of its tables, so its subscribers now need " +
                 pg::relation_name(compiled.definition.table),
             "", "Create it on each subscriber as a plain table with the same columns.");
}

void notice_plan(const refresh::Compiled& compiled) {
  const std::string name = pg::final_name(compiled.definition.table);
  const std::vector<delta::Stage>& stages = compiled.plan().stages;
  for (size_t i = 0; i < stages.size() && compiled.definition.mode != catalog::Mode::Full; ++i) {
    const std::string part = stages.size() == 1 ? name : format("stage {} of {}", i + 1, name);
    const delta::Cost cost = stages[i].rule.cost(compiled.plan(), stages[i]);
    if (stages[i].is_recomputed()) {
      pg::notice(
          format("{} will be recomputed {} because of {}", part,
                 stages[i].always ? "at every refresh" : "whenever its input changes", stages[i].why.words),
          "",
          stages[i].why.kind == delta::Reason::OpaqueFunction
              ? "If its result depends only on its arguments, declare it IMMUTABLE. If it reads "
                "tables, write it as one SELECT in LANGUAGE sql, without SECURITY DEFINER or SET."
          : stages[i].why.kind == delta::Reason::MaterializedView
              ? "Convert that too, with pgtrickle.convert_materialized_view()."
              : "pgtrickle.explain_st() shows the stages.");
    } else if (cost.extent != delta::Cost::Change && !cost.cured_by_advice) {
      pg::notice(format("{} may cost more than its changes. It reads: {}", part, cost.words), "",
                 "pgtrickle.explain_st() shows the stages.");
    }
  }
  if (compiled.analysis.ordered) {
    pg::notice("the ORDER BY of the query has no effect: a table has no order", "",
               "Use ORDER BY when you select from " + name + ".");
  }
  for (const auto& [statement, reason] : index_advice(compiled, AdviceFor::OneTable).reasons) {
    pg::notice(format("refreshes of {} will read more of a source than they need unless it gets an index: {}",
                      name, statement),
               reason);
  }
  notice_publications(compiled);
}

catalog::RelationNames names_in(Query* query) {
  std::set<std::pair<std::string, std::string>> names;
  for (const Oid relid : pg::relations_in(pg::node(query)))
    names.emplace(PG(get_namespace_name(get_rel_namespace(relid))), PG(get_rel_name(relid)));
  return {names.begin(), names.end()};
}

}  // namespace

void check_properties(const Definition& definition) {
  if (definition.rewrite && definition.mode != catalog::Mode::Immediate) {
    throw pg::Error(ERRCODE_INVALID_PARAMETER_VALUE,
                    "only an IMMEDIATE stream table can answer other queries",
                    "A table of another mode lags behind its sources.",
                    "Use refresh_mode => 'IMMEDIATE', or rewrite => false.");
  }
  if (definition.rewrite && !definition.frozen_where.empty()) {
    throw pg::Error(ERRCODE_INVALID_PARAMETER_VALUE,
                    "a stream table with frozen_where cannot answer other queries",
                    "Its frozen rows no longer follow its sources.", "Use rewrite => false.");
  }
  if (definition.mode != catalog::Mode::Immediate || !definition.progressive) return;
  throw pg::Error(ERRCODE_INVALID_PARAMETER_VALUE, "an IMMEDIATE stream table cannot be progressive",
                  "Its reads are always complete, and a progressive refresh shows a part at a time.",
                  "Use visibility 'atomic', or another refresh_mode.");
}

void store_new_query(Definition& definition, Query* query) {
  definition.pinned_settings = catalog::settings_to_pin();
  definition.source_names = names_in(query);
  definition.consent.emplace();
  catalog::store_query(definition, query);
  pg::lock(pg::Lock::Refresh, definition.table);
  // Nothing that the last query was seen to read counts any more.
  refresh::save_consent(definition.table, {});
  refresh::accept_authors(definition);
}

void ensure_replica_identity(Oid table) {
  if (pg::CatalogRow<FormData_pg_class>(RELOID, table)->relreplident == REPLICA_IDENTITY_INDEX) return;
  pg::execute_for_user(GetUserId(), format("ALTER TABLE {} REPLICA IDENTITY FULL", pg::relation_name(table)));
}

std::string publication_of_new_tables(Oid schema) {
  List* publications = PG(list_concat(GetAllTablesPublications(), GetSchemaPublications(schema)));
  return publications == NIL ? ""
                             : pg::quote_name(PG(get_publication_name(linitial_oid(publications), false)));
}

Oid create_table(RangeVar* name, Query* query) {
  const Oid schema = PG(RangeVarGetCreationNamespace(name));
  check_schema(schema);
  std::vector<std::string> columns;
  for (const OutputColumn& column : columns_of(query)) columns.push_back(column.name + " " + column.type);
  pg::execute_for_user(GetUserId(), format("CREATE TABLE {} ({})", pg::qualified_name(schema, name->relname),
                                           fmt::join(columns, ", ")));
  return PG(get_relname_relid(name->relname, schema));
}

void create(RangeVar* name, Query* query, Definition& definition) {
  definition.table = create_table(name, query);
  define(definition, query);
}

void define(Definition& definition, Query* query) {
  check_properties(definition);
  ensure_replica_identity(definition.table);
  store_new_query(definition, query);
  state::save({.table = definition.table, .gap = catalog::Gap{catalog::Gap::NotFilled}});
}

void activate(const Definition& definition, bool fill, bool converting) {
  catalog::refuse_cycles(definition);
  const auto compiled = refresh::compile(definition);
  // Its deltas are those of the shards.
  const bool combines = citus::combines_partials(definition);
  if (!combines) check_plan(*compiled, converting);
  frozen::check_condition(*compiled);
  frozen::ensure_guard(definition);
  state::State state = state::find_state(definition.table).value_or(state::State{definition.table});
  refresh::reconcile(*compiled, state);
  state::save(state);
  combines ? notice_publications(*compiled) : notice_plan(*compiled);
  if (fill) refresh::refresh(definition.table, {.defining = true});
}

void redefine(const Definition& old, Definition wanted, Query* query, bool fill) {
  check_properties(wanted);
  if (citus::redefine(old, wanted, query, fill)) return;
  if (wanted.mode == catalog::Mode::Immediate && old.mode != wanted.mode) refuse_foreign_keys_to(old.table);
  // Plans that read the table depend on its mode.
  if (old.mode != wanted.mode) PG(CacheInvalidateRelcacheByRelid(old.table));
  if (old.rewrite && !wanted.rewrite) catalog::replan_readers_of_sources(old);
  const bool new_query =
      query != nullptr &&
      (old.query_view == InvalidOid || pg::query_sql(query) != pg::query_sql(stored_query(old.query_view)));
  const auto properties = [](const Definition& d) {
    return std::tie(d.schedule, d.mode, d.progressive, d.suspended, d.source_names, d.typed_query,
                    d.frozen_where, d.rewrite);
  };
  if (query != nullptr) wanted.source_names = names_in(query);
  const bool new_condition = old.frozen_where != wanted.frozen_where;
  if (new_query || new_condition) frozen::prepare_change(old, wanted);
  if (new_query) {
    // frozen::prepare_change() has checked them against another condition.
    replace_query(old, wanted, query, fill, new_condition ? 0 : frozen::count_rows(old));
  } else if (properties(old) != properties(wanted)) {
    catalog::store_properties(wanted);
  }
  if (!new_query && (old.mode != wanted.mode || new_condition)) {
    activate(wanted, false);
    if (fill) refresh::refresh(wanted.table, {});
  }
  if (old.suspended == wanted.suspended) return;
  maintenance::narrow_at_commit();
  const state::State state = state::find_state(old.table).value_or(state::State{});
  for (const auto& need : wanted.suspended ? state::Needs{} : state.needs) {
    // Others take the table for paused until we commit.
    pg::lock(pg::Lock::Retention, need.first.relid, ShareLock);
    maintenance::start_capture_at_commit(need.first);
  }
}

Query* stored_query(Oid view) {
  const pg::OpenRelation relation(view, AccessShareLock);
  Query* query = pg::copy(linitial_node(Query, relation->rd_rules->rules[0]->actions));
  PG(pg::compat::remove_view_itself(query));
  for (TargetEntry* entry : pg::items<TargetEntry>(query->targetList)) {
    if (!entry->resjunk) entry->resname = PG(get_attname(view, entry->resno, false));
  }
  return query;
}

}  // namespace pg_trickle::api
