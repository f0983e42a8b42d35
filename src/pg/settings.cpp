#include "pg_trickle/pg/settings.hpp"

#include <climits>

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::pg {
namespace {

Settings current;

void define(const char* name, const char* description, int& value, int min, int max, int flags = 0,
            GucContext context = PGC_SIGHUP) {
  DefineCustomIntVariable(name, description, nullptr, &value, value, min, max, context, flags, nullptr,
                          nullptr, nullptr);
}

void define_share(const char* name, const char* description, double& value, double min) {
  DefineCustomRealVariable(name, description, nullptr, &value, value, min, 1, PGC_SIGHUP, 0, nullptr, nullptr,
                           nullptr);
}

void define_rewrite() {
  static constexpr std::array<config_enum_entry, 10> kChoices{{{"on", WhereCheaper, false},
                                                               {"always", Always, false},
                                                               {"off", Never, false},
                                                               {"true", WhereCheaper, true},
                                                               {"yes", WhereCheaper, true},
                                                               {"1", WhereCheaper, true},
                                                               {"false", Never, true},
                                                               {"no", Never, true},
                                                               {"0", Never, true},
                                                               {nullptr, 0, false}}};
  const GucEnumAssignHook replan = [](int wanted, void*) {
    if (wanted != current.rewrite) ResetPlanCache();
  };
  DefineCustomEnumVariable("pg_trickle.rewrite", "Whether the planner answers queries from stream tables.",
                           nullptr, &current.rewrite, WhereCheaper, kChoices.data(), PGC_USERSET, GUC_EXPLAIN,
                           nullptr, replan, nullptr);
}

}  // namespace

const Settings& settings() { return current; }

void define_settings() {
  static constexpr std::array<config_enum_entry, 3> kDurabilities{
      {{"logged", Logged, false}, {"unlogged", Unlogged, false}, {nullptr, 0, false}}};
  DefineCustomBoolVariable("pg_trickle.enabled", "Runs scheduled refreshes. Capture goes on when off.",
                           nullptr, &current.enabled, current.enabled, PGC_SIGHUP, 0, nullptr, nullptr,
                           nullptr);
  DefineCustomBoolVariable("pg_trickle.capture_shortcut", "Records changes without queueing their triggers.",
                           nullptr, &current.capture_shortcut, current.capture_shortcut, PGC_SUSET, 0,
                           nullptr, nullptr, nullptr);
  DefineCustomEnumVariable("pg_trickle.change_buffer_durability",
                           "Whether change buffers are written to WAL.", nullptr,
                           &current.change_buffer_durability, Logged, kDurabilities.data(), PGC_SIGHUP, 0,
                           nullptr, nullptr, nullptr);
  define("pg_trickle.pipeline_batch_size", "Rows that one MERGE applies.", current.pipeline_batch_size, 1,
         1 << 24, 0, PGC_USERSET);
  define("pg_trickle.memory_budget_mb", "Megabytes from which every memory and buffer ceiling is derived.",
         current.memory_budget_mb, 16, 1 << 20);
  define("pg_trickle.min_free_space_mb",
         "Megabytes that change buffers leave free in a tablespace; -1 chooses by its size.",
         current.min_free_space_mb, -1, INT_MAX);
  define("pg_trickle.max_refresh_workers", "Refresh worker processes in the cluster.",
         current.max_refresh_workers, 1, 64);
  define("pg_trickle.max_concurrent_refreshes", "Scheduled refreshes that run at once in the cluster.",
         current.max_concurrent_refreshes, 1, 64);
  define_share("pg_trickle.load_shed_threshold",
               "Load pressure above which refreshes are deferred; 0 never defers.",
               current.load_shed_threshold, 0);
  define_share("pg_trickle.max_refresh_cpu_share",
               "Share of the machine's CPU that refreshes may take under load.",
               current.max_refresh_cpu_share, 0.001);
  define("pg_trickle.scheduled_lock_timeout_ms",
         "Most milliseconds that a scheduled refresh waits for a lock.", current.scheduled_lock_timeout_ms, 1,
         INT_MAX);
  define("pg_trickle.scheduled_statement_timeout_ms", "Most milliseconds that a scheduled refresh runs.",
         current.scheduled_statement_timeout_ms, 1, INT_MAX);
  define("pg_trickle.max_consecutive_errors",
         "Failed refreshes in a row that put a stream table in status ERROR.", current.max_consecutive_errors,
         1, INT_MAX);
  define("pg_trickle.default_schedule_seconds",
         "Seconds of lag for a calculated schedule with nothing downstream.",
         current.default_schedule_seconds, 1, 86400 * 365);
  define_rewrite();
  MarkGUCPrefixReserved("pg_trickle");
}

int running_release() { return pg_strtoint32(GetConfigOption("server_version_num", false, false)); }

}  // namespace pg_trickle::pg
