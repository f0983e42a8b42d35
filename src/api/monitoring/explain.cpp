// The SQL functions that describe a stream table's definition and plan.
#include "pg_trickle/api/monitoring/monitoring.hpp"

#include "pg_trickle/api/acceleration/proposal.hpp"
#include "pg_trickle/api/lifecycle/arguments.hpp"

#include "pg_trickle/api/monitoring/sizes.hpp"
#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/catalog/definition_writer.hpp"
#include "pg_trickle/catalog/format.hpp"
#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/delta/stage_sql.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/reconcile.hpp"

namespace pg_trickle::api {
namespace {

using fmt::format;

// In this session, now and after a RESET.
bool holds_anyway(const std::string& setting, const std::string& value) {
  return value == PG(GetConfigOption(setting.c_str(), false, false)) &&
         value == PG(GetConfigOptionResetString(setting.c_str()));
}

bool needs_search_path(const catalog::Definition& definition) {
  const pg::OpenRelation view(citus::view_of_given_query(definition), AccessShareLock);
  return !analyze::lost_in_print(PG(get_view_query(view.get()))).empty();
}

catalog::Definition watched_argument(FunctionCallInfo fcinfo) {
  const Oid table = named_stream_table(fcinfo).table;
  if (!may_watch(table)) require_owner(table);
  const auto definition = catalog::find_definition_to_print(table);
  return definition ? *definition : named_stream_table(fcinfo);
}

// With the columns' present names.
std::string query_text(const catalog::Definition& definition) {
  const pg::RunAs owner(pg::relation_owner(definition.table));
  const pg::LocalSettings settings;
  pg::print_exactly(settings);
  return pg::select_latest(
      format("SELECT btrim(pg_get_viewdef({}::oid), ' ;')", citus::view_of_given_query(definition)))[0][0];
}

using Properties = std::vector<std::pair<std::string, std::string>>;

// `sizes` has each stage's bytes, where they are known.
Properties explain(const refresh::Compiled& compiled, const std::vector<std::optional<int64>>& sizes) {
  Properties rows;
  const auto add = [&](const std::string& property, const std::string& value) {
    rows.emplace_back(property, value);
  };
  const catalog::Definition& definition = compiled.definition;
  const delta::Plan& plan = compiled.plan();
  add("refresh_mode", catalog::mode_name(definition.mode));
  if (const std::string how = citus::explain_distribution(definition); !how.empty()) add("distribution", how);
  for (const auto& entry : plan.captured) {
    add(format("source {}", entry.first + 1), plan.query.sources[entry.first].table);
  }
  for (size_t i = 0; i < plan.stages.size(); ++i) {
    const delta::Stage& stage = plan.stages[i];

    add(format("stage {}", i + 1), stage.rule.explanation(stage));
    add(format("stage {} cost", i + 1), stage.rule.cost(plan, stage).words);
    add(format("stage {} table", i + 1), stage.table);
    add(format("stage {} size", i + 1), sizes[i] ? std::to_string(*sizes[i]) : "");
    add(format("stage {} delta SQL", i + 1), delta::explained_sql(plan, stage));
  }
  for (const auto& [name, value] : definition.pinned_settings) add("pinned setting " + name, value);
  const IndexAdvice advice = index_advice(compiled, AdviceFor::OwnersTables);
  for (const auto& [statement, reason] : advice.reasons) {
    add("index advice", statement);
    add("index advice reason", reason);
  }
  for (const std::string& index : advice.not_needed) add("index not needed", index);
  return rows;
}

Datum return_properties(FunctionCallInfo fcinfo, const Properties& rows) {
  const pg::ResultSet result(fcinfo);
  for (const auto& [property, value] : rows)
    result.add({pg::text_datum(property),
                value.empty() && property.ends_with(" size") ? pg::Value() : pg::text_datum(value)});
  refresh::enforce_cache_budget();
  return 0;
}

}  // namespace

void tentatively(const std::function<void()>& body) {
  struct RollBack : std::exception {};
  try {
    pg::in_subtransaction([&] {
      body();
      throw RollBack();
    });
  } catch (const RollBack&) {
    return;
  }
}

// A query is planned from a view, so one is made and rolled back.
void with_draft(Query* query, catalog::Mode mode, const std::function<void(const refresh::Compiled&)>& use) {
  tentatively([&] {
    catalog::Definition definition = catalog::draft_definition(query);
    definition.mode = mode;
    definition.pinned_settings = catalog::settings_to_pin();
    use(*refresh::compile(definition));
  });
}

PG_TRICKLE_FUNCTION(explain_st) {
  const catalog::Definition definition = watched_argument(fcinfo);
  if (citus::give_explanation(fcinfo, definition.table)) return 0;
  const auto compiled = refresh::compile(definition);
  std::vector<std::optional<int64>> sizes;
  for (const Oid stage : refresh::stage_tables(definition)) sizes.push_back(bytes_on_disk(stage));
  // A new plan gets its stages at its first refresh.
  sizes.resize(compiled->plan().stages.size() - 1);
  sizes.push_back(bytes_on_disk(definition.table));
  return return_properties(fcinfo, explain(*compiled, sizes));
}

PG_TRICKLE_FUNCTION(explain_query) {
  catalog::require_usable_store();
  PG(PreventCommandDuringRecovery("explain_query()"));
  const std::string text = required_text(fcinfo, 0, "query");
  Query* query = parse_with_parameters(text);
  const auto is_parameter = [](Node* node, int) {
    return IsA(node, Param) && castNode(Param, node)->paramkind == PARAM_EXTERN;
  };
  const auto proposal =
      pg::contains(pg::node(query), is_parameter) ? std::optional(propose(query)) : std::nullopt;
  Query* stored = parse_query(proposal ? proposal->sql : text);
  if (const std::string how = citus::explain_shards(stored); !how.empty())
    return return_properties(fcinfo, {{"distribution", how}});
  Properties rows;
  with_draft(stored, proposal ? catalog::Mode::Immediate : catalog::Mode::Auto,
             [&](const refresh::Compiled& compiled) {
               const std::vector<int64> sizes = estimated_bytes(compiled);
               rows = explain(compiled, {sizes.begin(), sizes.end()});
             });
  if (proposal && !proposal->index.empty()) rows.emplace(rows.begin(), "index", proposal->index);
  if (proposal) rows.emplace(rows.begin(), "query", proposal->sql);
  return return_properties(fcinfo, rows);
}

PG_TRICKLE_FUNCTION(get_stream_table_def) {
  const catalog::Definition definition = watched_argument(fcinfo);
  std::string sql = format(
      "SELECT pgtrickle.create_stream_table(name => {}, query => {}, schedule => {}, refresh_mode => "
      "'{}', visibility => '{}'{}{});",
      pg::quote_text(pg::relation_name(definition.table)), pg::quote_text(query_text(definition)),
      pg::quote_text(definition.schedule), catalog::mode_name(definition.mode),
      definition.progressive ? "progressive" : "atomic",
      definition.frozen_where.empty() ? "" : ", frozen_where => " + pg::quote_text(definition.frozen_where),
      definition.rewrite ? ", rewrite => true" : "");
  for (const auto& [name, value] : definition.pinned_settings) {
    if (name == "search_path" ? !needs_search_path(definition) : holds_anyway(name, value)) continue;
    // The path is a list of quoted names already.
    sql = format("SET {0} = {1};\n{2}\nRESET {0};", name,
                 name == "search_path" ? value : pg::quote_text(value), sql);
  }
  return pg::text_datum(sql);
}

}  // namespace pg_trickle::api
