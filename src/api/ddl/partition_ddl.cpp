// Tells capture of the statements that add, remove or move the tables of a source. None of this reads a row,
// or looks at the other partitions.
#include "pg_trickle/api/ddl/statements.hpp"

#include "pg_trickle/capture/append.hpp"
#include "pg_trickle/capture/events.hpp"
#include "pg_trickle/capture/segment.hpp"
#include "pg_trickle/capture/triggers.hpp"
#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/maintenance/at_commit.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/state/state.hpp"

namespace pg_trickle::api {
namespace {

using capture::TableEvent;

// Maintenance holds a capture's lock only briefly. For anyone else, the readers' rebuild is the lesser evil.
constexpr int kCapturePatienceMs = 500;

class TableStatement : pg::Scope {
 public:
  explicit TableStatement(Node* statement)
      : keeps_rows(IsA(statement, VacuumStmt) || IsA(statement, ClusterStmt)) {}
  ~TableStatement() { current = outer_; }

  static inline TableStatement* current = nullptr;
  bool keeps_rows;
  std::set<std::pair<Oid, Oid>> partitions;  // each with a table above it

 private:
  TableStatement* outer_ = std::exchange(current, this);
};

void give_up(capture::SourceId source) {
  capture::mark_gap(source, catalog::Gap::MembersChanged);
  maintenance::start_capture_at_commit(source);
}

// The statement holds the partition's exclusive lock, so no writer can fail to hear of its triggers.
void follow_partition(Oid partition, capture::SourceId source) {
  const bool joined = pg::with_ancestors(partition).contains(source.relid);
  const bool locked = pg::poll(pg::in_milliseconds(joined ? kCapturePatienceMs : 0),
                               [&] { return pg::try_lock(pg::Lock::Capture, source.relid); });
  if (!locked && joined) give_up(source);
  auto capture = locked ? capture::find_capture(source) : std::nullopt;
  if (!capture) return;
  const std::vector<Oid> tables = pg::inheritors(partition, NoLock);
  joined ? capture::add_triggers(*capture, tables) : capture::release_triggers(*capture, tables);
  capture::save(*capture);
  for (const Oid table : joined ? tables : std::vector<Oid>{}) {
    if (pg::is_partitioned(table)) continue;
    capture::mark_event(source,
                        {pg::may_have_rows(table) ? TableEvent::Filled : TableEvent::Replaced, table});
    const capture::Storage buffer = capture::storage_of(capture->active_segment(table));
    if (buffer.tablespace != PG(get_rel_tablespace(table)) || (pg::is_unlogged(table) && !buffer.unlogged))
      maintenance::start_capture_at_commit(source);
  }
}

// See Compiled::storage. A refresh that has the lock will find a gap.
void follow_stage(Oid stage, const TableEvent& move) {
  const Oid table =
      PG(get_rel_relkind(stage)) == RELKIND_RELATION ? catalog::stream_table_of(stage) : InvalidOid;
  if (table == InvalidOid || !pg::try_lock(pg::Lock::Refresh, table)) return;
  auto state = state::find_state(table);
  if (!state) return;
  state->storage += int64{move.to_file} - move.from_file;
  state::save(*state);
}

void follow_move(const TableEvent& move) {
  if (PG(get_rel_namespace(move.table)) == pg::store_schema()) return follow_stage(move.table, move);
  for (const Oid table : pg::with_ancestors(move.table)) {
    for (const bool only : {false, true}) {
      if ((!only || table == move.table) && capture::find_capture({table, only}))
        capture::mark_event({table, only}, move);
    }
  }
}

}  // namespace

void following_tables(Node* statement, const std::function<void()>& run) {
  TableStatement running(statement);
  run();
  if (!running.partitions.empty()) PG(CommandCounterIncrement());
  for (const auto& [partition, source] : running.partitions) follow_partition(partition, {source});
}

// A new table's own rows are not visible yet, so the rest waits for the end of the statement.
void on_partition_change(Oid partition, Oid parent) {
  const bool leaves = pg::is_partitioned(parent) && pg::with_ancestors(partition).contains(parent);
  for (const Oid table : pg::with_ancestors(parent)) {
    if (!capture::find_capture({table})) continue;
    // A snapshot can see what happens to it from now on, and not its return. Its scans read it all the same.
    for (const Oid member : leaves ? pg::inheritors(partition, NoLock) : std::vector<Oid>{}) {
      if (!pg::is_partitioned(member)) capture::mark_event({table}, {TableEvent::Left, member});
    }
    // After DETACH CONCURRENTLY a running refresh may still expect the triggers. Maintenance releases them.
    if (leaves && !pg::holds_lock(parent, AccessExclusiveLock)) continue;
    if (TableStatement::current != nullptr && pg::is_partitioned(parent)) {
      TableStatement::current->partitions.emplace(partition, table);
    } else {
      give_up({table});
    }
  }
}

// The lists of partitions show that it went, but not when. Its source may be going too, so this waits.
void on_partition_drop(Oid partition) {
  for (const Oid source : pg::with_ancestors(partition)) {
    if (source == partition || !capture::find_capture({source})) continue;
    maintenance::do_at_commit([source, partition] {
      if (pg::is_partitioned(source) && pg::relation_owner(partition) == InvalidOid &&
          capture::find_capture({source}))
        capture::mark_event({source}, {TableEvent::Left, partition});
    });
  }
}

void on_relation_change(Oid relid) {
  if (TableStatement::current == nullptr || !TableStatement::current->keeps_rows ||
      relid < FirstNormalObjectId || pg::store_schema() == InvalidOid)
    return;
  TableEvent move{TableEvent::Moved, relid};
  if (const pg::CatalogRow<FormData_pg_class> before(RELOID, relid);
      before && before->relkind == RELKIND_RELATION)
    move.from_file = before->relfilenode;
  pg::scan(RelationRelationId, ClassOidIndexId, {relid}, SnapshotSelf, [&](Relation, HeapTuple tuple) {
    move.to_file = pg::form<FormData_pg_class>(tuple)->relfilenode;
  });
  if (move.from_file == InvalidOid || move.from_file == move.to_file) return;
  // The server is in the middle of swapping files, and VACUUM commits before its statement ends. Should a
  // savepoint undo the move, the table will not have that file.
  maintenance::do_at_commit([move] {
    if (const pg::CatalogRow<FormData_pg_class> now(RELOID, move.table);
        now && now->relfilenode != move.from_file)
      follow_move(move);
  });
}

}  // namespace pg_trickle::api
