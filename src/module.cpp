#include "pg_trickle/api/ddl.hpp"
#include "pg_trickle/capture/target.hpp"
#include "pg_trickle/capture/writer.hpp"
#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/settings.hpp"
#include "pg_trickle/refresh/planning.hpp"
#include "pg_trickle/scheduler/scheduler.hpp"

// On 15 the server's macro does not export its function.
#pragma GCC visibility push(default)
extern "C" {
PG_MODULE_MAGIC;
}
#pragma GCC visibility pop

// Without preloading there is no scheduler, but capture goes on, so that writes succeed and none is lost.
PG_TRICKLE_EXPORT void _PG_init() {  // NOLINT(bugprone-reserved-identifier,readability-identifier-naming)
  using namespace pg_trickle;
  pg::define_settings();
  pg::watch_catalogs();
  capture::watch_captures();
  capture::watch_writes();
  refresh::inform_planner();
  api::watch_ddl();
  if (!process_shared_preload_libraries_in_progress) return;
  pg::reserve_gauges();
  scheduler::install();
}
