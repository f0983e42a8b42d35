#include "pg_trickle/scheduler/shared.hpp"

#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/shared_memory.hpp"

namespace pg_trickle::scheduler {
namespace {

constexpr policy::Instant kServerEpoch = std::chrono::sys_days(std::chrono::year(2000) / 1 / 1);

Shared* state = nullptr;

struct SharedArea {
  static constexpr const char* kName = "pg_trickle scheduler";
  static size_t size() { return sizeof(Shared); }
  static void attach(void* memory, bool fresh) {
    state = static_cast<Shared*>(memory);
    if (fresh) {
      std::construct_at(state);
      state->tranche = LWLockNewTrancheId();
      LWLockInitialize(&state->lock, state->tranche);
    }
    LWLockRegisterTranche(state->tranche, "pg_trickle");
  }
};

}  // namespace

void reserve_shared_state() { pg::reserve_shared_memory<SharedArea>(); }

Shared& shared() { return *state; }

Activity current_activity() { return state != nullptr ? Locked()->activity : Activity(); }

void wake_scheduler() {
  Latch* latch = Locked()->scheduler_latch;
  if (latch != nullptr) SetLatch(latch);
}

void wait_for_latch(policy::Duration timeout) {
  const auto milliseconds = std::max<int64>(0, std::chrono::ceil<std::chrono::milliseconds>(timeout).count());
  PG(WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, milliseconds, PG_WAIT_EXTENSION));
  ResetLatch(MyLatch);
  pg::check_for_interrupts();
  take_new_settings();
}

void take_new_settings() {
  if (ConfigReloadPending == 0 || IsTransactionState()) return;
  ConfigReloadPending = 0;
  PG(ProcessConfigFile(PGC_SIGHUP));
}

policy::Instant to_instant(TimestampTz timestamp) { return kServerEpoch + policy::Duration(timestamp); }

TimestampTz to_timestamp(policy::Instant instant) { return (instant - kServerEpoch).count(); }

BackgroundWorker describe_process(const char* type, const char* function) {
  BackgroundWorker process{};
  strlcpy(process.bgw_name, type, sizeof(process.bgw_name));
  strlcpy(process.bgw_type, type, sizeof(process.bgw_type));
  strlcpy(process.bgw_library_name, "pg_trickle", sizeof(process.bgw_library_name));
  strlcpy(process.bgw_function_name, function, sizeof(process.bgw_function_name));
  process.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION;
  process.bgw_start_time = BgWorkerStart_RecoveryFinished;
  process.bgw_restart_time = BGW_NEVER_RESTART;
  return process;
}

std::set<Oid> list_databases() {
  std::set<Oid> databases;
  pg::in_transaction([&] {
    pg::scan(DatabaseRelationId, InvalidOid, {}, nullptr, [&](Relation, HeapTuple tuple) {
      auto* database = pg::form<FormData_pg_database>(tuple);
      if (database->datallowconn && !database_is_invalid_form(database)) databases.insert(database->oid);
    });
  });
  return databases;
}

}  // namespace pg_trickle::scheduler
