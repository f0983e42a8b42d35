// A worker process: connects to one database and runs the jobs that arrive in its slot.
#include "pg_trickle/pg/compat.hpp"

#include "pg_trickle/maintenance/round.hpp"
#include "pg_trickle/pg/function_safety.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/scheduler/courtesy.hpp"
#include "pg_trickle/scheduler/jobs.hpp"
#include "pg_trickle/scheduler/scheduler.hpp"

namespace pg_trickle::scheduler {
namespace {

using namespace std::chrono_literals;

// For the rest of the worker's life, whatever the database's or role's default.
void override_setting(const char* name, const std::string& value) {
  PG(SetConfigOption(name, value.c_str(), PGC_SUSET, PGC_S_OVERRIDE));
}

// Each lightweight lock, such as a page's or the WAL's, holds off interrupts.
bool holds_no_internal_lock() { return InterruptHoldoffCount == 0 && CritSectionCount == 0; }

class Worker {
 public:
  Worker(Slot& slot, uint64 ticket) : slot_(slot), ticket_(ticket) {}

  void run() {
    if (!connect()) return;
    // One that has had to refuse a function makes way for another.
    while (owns_slot() && !pg::has_refused_function()) {
      if (const std::optional<Job> job = take_job()) {
        // One that is given job after job never rests.
        take_new_settings();
        deliver(perform(*job));
      } else {
        rest();
      }
    }
  }

 private:
  bool connect() {
    Oid database = InvalidOid;
    {
      const Locked lock;
      if (slot_.ticket != ticket_) return false;
      slot_.pid = MyProcPid;
      slot_.latch = MyLatch;
      database = slot_.job.task.key.database;
    }
    PG(BackgroundWorkerInitializeConnectionByOid(database, InvalidOid, 0));
    override_setting("application_name", "pg_trickle");
    override_setting("search_path", "pg_catalog, pg_temp");
    override_setting("default_transaction_isolation", "read committed");
    override_setting("default_transaction_read_only", "off");
    if (pg::compat::kHasTransactionTimeout) override_setting("transaction_timeout", "0");
    return true;
  }

  [[nodiscard]] bool owns_slot() const {
    const Locked lock;
    return slot_.ticket == ticket_;
  }

  std::optional<Job> take_job() {
    const Locked lock;
    if (slot_.ticket != ticket_ || slot_.state != Slot::State::Assigned) return std::nullopt;
    slot_.state = Slot::State::Running;
    slot_.clock_start = present();
    QueryCancelPending = 0;
    return slot_.job;
  }

  Report perform(const Job& job) {
    const auto lock_timeout = std::chrono::ceil<std::chrono::milliseconds>(job.task.deadlines.lock);
    override_setting("lock_timeout", std::to_string(lock_timeout.count()));
    // Under overload others always want the core, and yielding would only keep the job's snapshot for longer.
    std::optional<Courtesy> courtesy;
    if (!job.task.urgent && current_activity().throttle.stretch <= 1)
      courtesy.emplace(holds_no_internal_lock);
    try {
      return job.kind == Job::Kind::Refresh ? run_scheduled_refresh(job.task, slot_)
                                            : run_housekeeping(job.kind);
    } catch (const std::exception& error) {
      abort_job();
      const auto* server_error = dynamic_cast<const pg::Error*>(&error);
      const int sqlstate = server_error != nullptr ? server_error->sqlstate() : ERRCODE_INTERNAL_ERROR;
      if (sqlstate != ERRCODE_QUERY_CANCELED && sqlstate != ERRCODE_LOCK_NOT_AVAILABLE) {
        pg::log(fmt::format("pg_trickle housekeeping failed in database {}: {}", MyDatabaseId, error.what()));
        // Once can be a race with a DROP.
        if (std::exchange(housekeeping_failed_, true)) Locked()->activity.housekeeping_failed_at = present();
      }
      const Locked lock;
      return slot_.report;
    }
  }

  Report run_housekeeping(Job::Kind kind) {
    Report report;
    std::vector<Oid> awaiting;
    PG(pgstat_report_activity(STATE_RUNNING, "pg_trickle: maintenance"));
    pg::in_transaction([&] {
      report.installed = pg::store_schema() != InvalidOid;
      awaiting = adoption().awaiting();
      if (kind == Job::Kind::Discovery) report.has_tables = discover_tables() || !awaiting.empty();
    });
    if (kind == Job::Kind::Maintenance && report.installed) {
      const std::vector<Oid> urgent = maintenance::run_round();
      std::copy_n(urgent.begin(), std::min(urgent.size(), report.urgent.size()), report.urgent.begin());
      for (const Oid table : awaiting) pg::in_transaction([&] { adoption().adopt(table); });
    }
    housekeeping_failed_ = false;
    report.result = policy::Result::Done;
    return report;
  }

  void deliver(const Report& report) {
    account_for_cpu();
    PG(pgstat_report_activity(STATE_IDLE, nullptr));
    {
      const Locked lock;
      if (slot_.ticket != ticket_) return;
      slot_.report = report;
      // Otherwise its exit ends the job, so that it is given no other.
      if (!pg::has_refused_function()) slot_.state = Slot::State::Finished;
    }
    wake_scheduler();
  }

  static void rest() {
    try {
      // Autovacuum learns of our writes from these statistics.
      PG(pgstat_report_stat(false));
      wait_for_latch(1s);
    } catch (const pg::Error& error) {
      if (error.sqlstate() != ERRCODE_QUERY_CANCELED) throw;
    }
  }

  Slot& slot_;
  uint64 ticket_;
  bool housekeeping_failed_ = false;
};

}  // namespace

Adoption& adoption() {
  static Adoption chosen;
  return chosen;
}

PG_TRICKLE_EXPORT void pg_trickle_worker_main(Datum slot) {
  pqsignal(SIGHUP, SignalHandlerForConfigReload);
  pqsignal(SIGTERM, die);
  BackgroundWorkerUnblockSignals();
  uint64 ticket = 0;
  memcpy(&ticket, MyBgworkerEntry->bgw_extra, sizeof(ticket));
  pg::entry([&] { Worker(shared().slots.at(DatumGetUInt32(slot)), ticket).run(); });
}

}  // namespace pg_trickle::scheduler
