#include "pg_trickle/refresh/progress.hpp"

#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/shared_memory.hpp"
#include "pg_trickle/pg/storage.hpp"

extern "C" {
#include <storage/spin.h>
}

namespace pg_trickle::refresh {
namespace {

struct ProgressSlot {
  slock_t lock;
  ProgressReport report;
};

// One for each backend.
std::span<ProgressSlot> progress_slots;
ProgressReport own_report;

struct ProgressArea {
  static constexpr const char* kName = "pg_trickle progress";
  static size_t size() { return sizeof(ProgressSlot) * MaxBackends; }
  static void attach(void* memory, bool fresh) {
    progress_slots = {static_cast<ProgressSlot*>(memory), static_cast<size_t>(MaxBackends)};
    if (!fresh) return;
    std::uninitialized_value_construct(progress_slots.begin(), progress_slots.end());
    for (ProgressSlot& slot : progress_slots) SpinLockInit(&slot.lock);
  }
};

void publish_progress() noexcept {
  if (progress_slots.empty()) return;
  ProgressSlot& slot = progress_slots[MyProc - ProcGlobal->allProcs];
  SpinLockAcquire(&slot.lock);
  slot.report = own_report;
  SpinLockRelease(&slot.lock);
}

// A process that is terminated runs no destructor.
void withdraw_progress(int /*code*/, Datum /*argument*/) {
  own_report = {};
  publish_progress();
}

}  // namespace

Progress::Progress(Oid table, ProgressReport::Phase phase, size_t stages) : outer_(own_report) {
  static bool withdraws_at_exit = false;
  if (!std::exchange(withdraws_at_exit, true)) PG(before_shmem_exit(withdraw_progress, 0));
  // Nobody else can see a successor.
  table = pg::final_table(table);
  ProgressReport report{.pid = MyProcPid,
                        .database = MyDatabaseId,
                        .table = table,
                        .owner = pg::relation_owner(table),
                        .phase = phase,
                        .stage = 1,
                        .stages = static_cast<int>(stages),
                        .started_at = GetCurrentTimestamp()};
  pg::relation_name(table).copy(report.name.data(), report.name.size() - 1);
  own_report = report;
  publish_progress();
}

Progress::~Progress() {
  own_report = outer_;
  publish_progress();
}

void Progress::advance(size_t stage, int64 rows_done) {
  own_report.stage = static_cast<int>(stage) + 1;
  own_report.rows_done = rows_done;
  publish_progress();
}

std::vector<ProgressReport> progress_reports() {
  std::vector<ProgressReport> reports;
  for (ProgressSlot& slot : progress_slots) {
    SpinLockAcquire(&slot.lock);
    const ProgressReport report = slot.report;
    SpinLockRelease(&slot.lock);
    if (report.pid != 0 && report.database == MyDatabaseId) reports.push_back(report);
  }
  return reports;
}

void reserve_progress_reports() { pg::reserve_shared_memory<ProgressArea>(); }

}  // namespace pg_trickle::refresh
