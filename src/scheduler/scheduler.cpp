#include "pg_trickle/scheduler/scheduler.hpp"

#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/policy/timetable.hpp"
#include "pg_trickle/scheduler/observe.hpp"
#include "pg_trickle/scheduler/quiescence.hpp"
#include "pg_trickle/scheduler/records.hpp"
#include "pg_trickle/scheduler/ring.hpp"
#include "pg_trickle/scheduler/worker_pool.hpp"

namespace pg_trickle::scheduler {
namespace {

using namespace std::chrono_literals;
using policy::Duration;
using policy::Instant;

constexpr Duration kBusyTick = 40ms;
constexpr Duration kTick = 250ms;
constexpr Duration kCommitTick = 5ms;
constexpr Duration kMaintenancePeriod = 1s;
constexpr Duration kMaintenancePeriodWhileQuiescent = 10s;
constexpr Duration kListPeriod = 1s;
constexpr Duration kRetryDelay = 1s;
// Announcements prompt a discovery at once. These catch the rest, such as a transaction prepared before a
// restart.
constexpr Duration kDiscoveryPeriod = 30s;
constexpr Duration kDiscoveryPeriodWithoutExtension = 1h;
constexpr Duration kHousekeepingLockTimeout = 200ms;

// True once in each `period`.
bool every(Duration period, Instant& last, Instant now) {
  if (now >= last && now - last < period) return false;
  last = now;
  return true;
}

class Scheduler {
 public:
  void run() {
    while (ShutdownRequestPending == 0) {
      const Instant now = present();
      apply_settings();
      if (every(kListPeriod, listed_at_, now)) follow_database_list();
      read_ring(now);
      quiescence_.check(now);
      for (const Completion& completion : pool_.collect(now)) complete(completion, now);
      if (every(tick(), watched_at_, now)) watch(now);
      dispatch(now);
      publish(now);
      sleep(now);
    }
  }

 private:
  struct Database {
    Instant discovery_at;
    Instant maintenance_at = Instant::max();
    // Maintenance outlasts the last stream table, to clear away its capture.
    Instant maintenance_until = Instant::max();
    Instant last_maintenance;
    bool housekeeping = false;
    bool housekeeping_ran_last = false;
  };

  [[nodiscard]] Duration tick() const { return pool_.busy() ? kBusyTick : kTick; }

  void apply_settings() {
    const pg::Settings& settings = pg::settings();
    timetable_.set_limits(
        {static_cast<size_t>(pg::limit_bytes(pg::Component::DagQueue) / policy::kQueueEntryBytes),
         settings.enabled ? settings.max_concurrent_refreshes : 0,
         {std::chrono::milliseconds(settings.scheduled_lock_timeout_ms), deadline_cap()}});
    if (std::exchange(default_schedule_, settings.default_schedule_seconds) != default_schedule_) {
      rediscover_everything();
    }
  }

  void rediscover_everything() {
    for (auto& [oid, database] : databases_) database.discovery_at = {};
  }

  void follow_database_list() {
    const std::set<Oid> existing = list_databases();
    for (const Oid oid : existing) databases_.try_emplace(oid);
    std::erase_if(databases_, [&](const auto& entry) {
      if (existing.contains(entry.first)) return false;
      pool_.stop_workers(entry.first);
      timetable_.set_tables(entry.first, {}, listed_at_);
      store_specs(entry.first, {});
      shares_.forget(entry.first);
      return true;
    });
  }

  void read_ring(Instant now) {
    const RingReader::News news = ring_.read();
    if (news.reload_everything) rediscover_everything();
    for (const policy::TableKey key : news.changed) {
      Database& database = databases_[key.database];
      database.discovery_at = {};
      database.maintenance_until = Instant::max();
      timetable_.reset_backoff(key, now);
    }
    for (const policy::TableKey key : news.read) timetable_.expedite(key, now);
  }

  void complete(const Completion& completion, Instant now) {
    const auto& [job, report, elapsed] = completion;
    const Oid oid = job.task.key.database;
    if (job.kind == Job::Kind::Refresh)
      timetable_.finish(job.task.key, report.result, now, report.large_delta);
    if (job.kind != Job::Kind::Discovery)
      quiescence_.note(job.task.key, report.idle || job.kind == Job::Kind::Maintenance, now - elapsed);
    const auto found = databases_.find(oid);
    if (found == databases_.end()) return;
    shares_.charge(oid, elapsed);
    if (job.kind == Job::Kind::Refresh) return;
    Database& database = found->second;
    database.housekeeping = false;
    if (job.kind == Job::Kind::Discovery) return complete_discovery(oid, database, report, now);
    database.last_maintenance = now;
    database.maintenance_at = now + kMaintenancePeriod;
    for (const Oid table : report.urgent) timetable_.make_urgent({oid, table}, now);
  }

  void complete_discovery(Oid oid, Database& database, const Report& report, Instant now) {
    // An announcement that came meanwhile has set an earlier time.
    const auto discovery_in = [&](Duration delay) {
      database.discovery_at = std::min(database.discovery_at, now + delay);
    };
    if (report.result != policy::Result::Done) return discovery_in(kRetryDelay);
    timetable_.set_tables(oid, scheduled_specs(oid), now);
    discovery_in(report.installed ? kDiscoveryPeriod : kDiscoveryPeriodWithoutExtension);
    if (report.has_tables) database.maintenance_until = Instant::max();
    if (!report.has_tables)
      database.maintenance_until = std::min(database.maintenance_until, now + kDiscoveryPeriod);
    const bool needs_maintenance = report.installed && now < database.maintenance_until;
    database.maintenance_at = needs_maintenance ? std::min(database.maintenance_at, now) : Instant::max();
    if (!needs_maintenance) pool_.stop_workers(oid);
  }

  void watch(Instant now) {
    pool_.supervise(now);
    for (const Oid database : pool_.databases()) {
      if (database_wanted(database)) pool_.stop_workers(database);
    }
    const Duration elapsed = now - sampled_at_;
    if (!every(kTick, sampled_at_, now)) return;
    policy::LoadSample sample = sampler_.sample(elapsed);
    sample.snapshot_age = pool_.age_of_oldest_refresh(now);
    governor_.observe(elapsed, sample,
                      {pg::settings().load_shed_threshold, pg::settings().max_refresh_cpu_share});
  }

  // Housekeeping and refreshing take turns, so that neither starves the other when workers are short.
  [[nodiscard]] std::optional<Job> next_job(Oid oid, const Database& database, Instant now) const {
    const std::optional<policy::Task> task = timetable_.next(oid);
    const bool housekeeping_due =
        !database.housekeeping && std::min(database.discovery_at, database.maintenance_at) <= now;
    if (task && (!housekeeping_due || database.housekeeping_ran_last)) return Job{Job::Kind::Refresh, *task};
    if (!housekeeping_due) return std::nullopt;
    // A stream of announcements must not put maintenance off for ever.
    const bool discovery = database.discovery_at <= now && database.maintenance_at > now - kMaintenancePeriod;
    return Job{discovery ? Job::Kind::Discovery : Job::Kind::Maintenance,
               {{oid, InvalidOid}, {kHousekeepingLockTimeout, deadline_cap()}}};
  }

  bool skip_while_quiescent(const Job& job, Database& database, Instant now) {
    if (job.kind == Job::Kind::Discovery || !quiescence_.needless(job.task.key)) return false;
    if (job.kind == Job::Kind::Refresh) {
      timetable_.start(job.task.key, now);
      timetable_.finish(job.task.key, policy::Result::Done, now);
      skipped_at_ = now;
      return true;
    }
    // Maintenance also waits for readers to let go of locks, which no commit announces.
    if (now - database.last_maintenance >= kMaintenancePeriodWhileQuiescent) return false;
    database.maintenance_at = now + kMaintenancePeriod;
    return true;
  }

  bool start_next_job(Oid oid, Instant now) {
    Database& database = databases_.at(oid);
    const std::optional<Job> job = next_job(oid, database, now);
    if (!job) return false;
    if (skip_while_quiescent(*job, database, now)) return true;
    if (!pool_.assign(*job, now)) {
      short_of_workers_ = true;
      return false;
    }
    shares_.start(oid);
    database.housekeeping_ran_last = job->kind != Job::Kind::Refresh;
    database.housekeeping = database.housekeeping || database.housekeeping_ran_last;
    if (job->kind == Job::Kind::Refresh) timetable_.start(job->task.key, now);
    if (job->kind == Job::Kind::Discovery) database.discovery_at = Instant::max();
    return true;
  }

  void dispatch(Instant now) {
    const bool was_overflowing = timetable_.overflowing();
    if (pg::settings().enabled) timetable_.advance(now, governor_.throttle());
    pg::report_use(pg::Component::DagQueue,
                   static_cast<int64>(timetable_.queued()) * policy::kQueueEntryBytes);
    if (timetable_.overflowing() && !was_overflowing) pg::count_limit_hit(pg::Component::DagQueue);

    std::vector<Oid> contenders;
    for (const auto& [oid, database] : databases_) {
      if (next_job(oid, database, now)) contenders.push_back(oid);
    }
    shares_.sort(contenders);
    short_of_workers_ = false;
    while (!contenders.empty()) {
      std::erase_if(contenders, [&](Oid oid) { return !start_next_job(oid, now); });
    }
  }

  void publish(Instant now) {
    for (const auto& change : timetable_.take_changes()) {
      update_record(change.first, [&](Record& record) { record.standing = change.second; });
    }
    const Locked state;
    Activity& activity = state->activity;
    activity.load_pressure = governor_.pressure();
    activity.cpu_share = governor_.cpu_share();
    activity.throttle = governor_.throttle();
    activity.deferred_refreshes = timetable_.deferrals();
    activity.running_refreshes = timetable_.running();
    activity.queued_refreshes = static_cast<int>(timetable_.queued());
    activity.databases = static_cast<int>(std::ranges::count_if(
        databases_, [](const auto& entry) { return entry.second.maintenance_at != Instant::max(); }));
    activity.no_process_at = pool_.no_process_at();
    if (activity.throttle.out_of_cpu) activity.out_of_cpu_at = now;
  }

  void sleep(Instant now) const {
    Instant until = watched_at_ + (short_of_workers_ ? kBusyTick : tick());
    if (until <= now) until = now + kBusyTick;
    if (pg::settings().enabled) until = std::min(until, timetable_.next_event());
    // While the cluster is quiescent, waking for each table would be all of the cost.
    until = std::max(until, std::min(skipped_at_, now) + kBusyTick);
    if (ring_.expecting()) until = std::min(until, now + kCommitTick);
    wait_for_latch(until - present());
  }

  std::map<Oid, Database> databases_;
  policy::Timetable timetable_;
  policy::FairShare shares_;
  policy::LoadGovernor governor_;
  LoadSampler sampler_;
  Quiescence quiescence_;
  RingReader ring_;
  WorkerPool pool_;
  Instant listed_at_;
  Instant watched_at_;
  Instant skipped_at_;
  Instant sampled_at_ = present();
  int default_schedule_ = 0;
  bool short_of_workers_ = false;
};

void attach_scheduler() {
  const Locked state;
  state->scheduler_latch = MyLatch;
  state->activity.pid = MyProcPid;
}

void detach_scheduler(int /*code*/, Datum /*argument*/) {
  LWLockReleaseAll();
  WorkerPool::terminate_all();
  const Locked state;
  state->scheduler_latch = nullptr;
  state->activity = {};
}

}  // namespace

PG_TRICKLE_EXPORT void pg_trickle_scheduler_main(Datum /*argument*/) {
  pqsignal(SIGHUP, SignalHandlerForConfigReload);
  pqsignal(SIGTERM, SignalHandlerForShutdownRequest);
  BackgroundWorkerUnblockSignals();
  BackgroundWorkerInitializeConnection(nullptr, nullptr, 0);
  SetConfigOption("default_transaction_isolation", "read committed", PGC_SUSET, PGC_S_OVERRIDE);
  before_shmem_exit(detach_scheduler, 0);
  attach_scheduler();
  pg::entry([] { Scheduler().run(); });
  // Any other code than 0 has the postmaster start us again, unless it is shutting down.
  proc_exit(1);
}

void install() {
  reserve_shared_state();
  announce_through_ring();
  if (IsBinaryUpgrade) return;
  BackgroundWorker process = describe_process("pg_trickle scheduler", "pg_trickle_scheduler_main");
  process.bgw_restart_time = 1;
  RegisterBackgroundWorker(&process);
}

}  // namespace pg_trickle::scheduler
