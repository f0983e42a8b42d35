// Keeps TimescaleDB from making a hypertable of a stream table, which could then be neither refreshed nor
// read right. That takes no DDL, so a transaction that has called the function is checked as it commits.
#include "pg_trickle/analyze/dependencies.hpp"
#include "pg_trickle/api/ddl/statements.hpp"
#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::api {
namespace {

// Our other hook, so it is not null.
object_access_hook_type access_before_hypertables = nullptr;
bool may_have_made_hypertable = false;

void note_call(ObjectAccessType access, Oid catalog, Oid object, int column, void* argument) {
  access_before_hypertables(access, catalog, object, column, argument);
  if (access != OAT_FUNCTION_EXECUTE || object < FirstNormalObjectId || IsInParallelMode()) return;
  const char* name = get_func_name(object);
  if (name != nullptr && std::strcmp(name, "create_hypertable") == 0) may_have_made_hypertable = true;
}

void refuse_hypertables() {
  if (pg::store_schema() == InvalidOid) return;
  for (const catalog::Definition& definition : catalog::all_definitions()) {
    if (!analyze::is_hypertable(definition.table)) continue;
    throw pg::Error(
        ERRCODE_FEATURE_NOT_SUPPORTED,
        fmt::format("stream table {} cannot be a hypertable", pg::relation_name(definition.table)),
        "Its rows must be stored in the table itself.", "Leave it a plain table, and index its time column.");
  }
}

void check_hypertables(XactEvent event, void* /*argument*/) {
  if (std::exchange(may_have_made_hypertable, false) &&
      (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE))
    pg::entry(refuse_hypertables);
}

}  // namespace

void watch_for_hypertables() {
  if (std::strstr(shared_preload_libraries_string, "timescaledb") == nullptr) return;
  access_before_hypertables = std::exchange(object_access_hook, note_call);
  RegisterXactCallback(check_hypertables, nullptr);
}

}  // namespace pg_trickle::api
