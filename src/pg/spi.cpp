#include "pg_trickle/pg/spi.hpp"

namespace pg_trickle::pg {
namespace {

void run(const std::string& sql, bool read_only) {
  const int status = PG(SPI_execute(sql.c_str(), read_only, 0));
  if (status < 0) throw Error(ERRCODE_INTERNAL_ERROR, SPI_result_code_string(status), sql);
}

void without_event_triggers(Oid role, const std::function<void()>& body) {
  const RunAs restricted(role);
  const LocalSettings settings;
  settings.set("session_replication_role", "replica");
  for (const auto& [name, value] : internal_ddl_settings()) settings.set(name, value);
  body();
}

}  // namespace

void execute(const std::string& sql) {
  const SpiConnection connection;
  run(sql, false);
}

void execute_for_user(Oid role, const std::string& sql) {
  const RunAs restricted(role, namespace_search_path);
  execute(sql);
}

void execute_internal(Oid role, const std::string& sql) {
  without_event_triggers(role, [&] { execute(sql); });
}

void execute_internal(Oid role, const std::string& sql, Node* parsed) {
  PlannedStmt statement{.type = T_PlannedStmt, .commandType = CMD_UTILITY, .utilityStmt = parsed};
  without_event_triggers(role, [&] {
    PG(ProcessUtility(&statement, sql.c_str(), false, PROCESS_UTILITY_QUERY, nullptr, nullptr, None_Receiver,
                      nullptr));
  });
  PG(CommandCounterIncrement());
}

std::vector<std::pair<const char*, const char*>>& internal_ddl_settings() {
  static std::vector<std::pair<const char*, const char*>> settings;
  return settings;
}

TextRows select(const std::string& sql) {
  Assert(ActiveSnapshotSet());
  const SpiConnection connection;
  run(sql, true);
  const SPITupleTable* result = SPI_tuptable;
  TextRows rows(result->numvals);
  for (size_t row = 0; row < rows.size(); ++row) {
    for (int column = 1; column <= result->tupdesc->natts; ++column) {
      const char* value = PG(SPI_getvalue(result->vals[row], result->tupdesc, column));
      rows[row].emplace_back(value != nullptr ? value : "");
    }
  }
  return rows;
}

TextRows select_latest(const std::string& sql) {
  PG(CommandCounterIncrement());
  const UseSnapshot latest(PG(GetLatestSnapshot()));
  return select(sql);
}

Estimate estimate(const std::string& sql) {
  const SpiConnection connection;
  SPIPlanPtr statement = PG(SPI_prepare(sql.c_str(), 0, nullptr));
  CachedPlan* cached = PG(SPI_plan_get_cached_plan(statement));
  const Plan* root = linitial_node(PlannedStmt, cached->stmt_list)->planTree;
  const auto* source = static_cast<CachedPlanSource*>(linitial(SPI_plan_get_plan_sources(statement)));
  const Estimate result{root->plan_rows, root->plan_width,
                        PG(contain_volatile_functions(reinterpret_cast<Node*>(source->query_list)))};
  PG(ReleaseCachedPlan(cached, nullptr));
  return result;
}

}  // namespace pg_trickle::pg
