// The pg_trickle.* settings.
#pragma once

#include <cstdint>

namespace pg_trickle::pg {

enum Durability : int { Logged, Unlogged };
enum Rewriting : int { Never, WhereCheaper, Always };

struct Settings {
  bool enabled = true;
  bool capture_shortcut = true;
  int pipeline_batch_size = 4096;
  int memory_budget_mb = 256;
  int min_free_space_mb = -1;
  int change_buffer_durability = Logged;
  int max_refresh_workers = 4;
  int max_concurrent_refreshes = 2;
  double load_shed_threshold = 0.8;
  double max_refresh_cpu_share = 0.1;
  int scheduled_lock_timeout_ms = 30000;
  int scheduled_statement_timeout_ms = 900000;
  int max_consecutive_errors = 3;
  int default_schedule_seconds = 1;
  int rewrite = WhereCheaper;
};

const Settings& settings();
void define_settings();
// server_version_num, which need not be the one that we were built for.
int running_release();

}  // namespace pg_trickle::pg
