// Which of a source's partitions have come, gone or been replaced since a reader's frontier.
//
// Which partitions a scan reads does not follow its snapshot. So the list that the reader's scans used is
// stored with its frontier, and compared with the list that they use now. Events add what the lists cannot
// show. The order of things does not matter: a partition that is not settled counts only by what it held at
// the frontier and by what it holds now.
#pragma once

#include "pg_trickle/capture/events.hpp"
#include "pg_trickle/changes/change_source.hpp"
#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::changes {

class Membership {
 public:
  Membership(const Question& question, std::vector<capture::TableEvent> events)
      : source_(question.capture.source.relid), now_(question.partitions), events_(std::move(events)) {
    differs = !events_.empty();
    if (!now_) {
      std::ranges::copy(capture::member_tables(question.capture.source, NoLock),
                        std::inserter(inheritors_, inheritors_.end()));
      return;
    }
    std::optional<Leaves> then;
    catalog::Ledger("partitions").read({question.reader, source_}, [&](catalog::LedgerRow& row) {
      row.value();
      row.value();
      known = true;
      if (DatumGetInt64(row.datum()) != now_->digest || !events_.empty()) then = decoded(row.integers());
    });
    if (then) compare(*then);
  }

  static void remember(Oid reader, Oid source, const analyze::Partitions& partitions) {
    catalog::Integers values;
    for (const auto& [table, leaf] : partitions.leaves) {
      values.insert(values.end(), {table, leaf.file, std::ssize(leaf.ranges)});
      for (const analyze::KeyRange& range : leaf.ranges)
        values.insert(values.end(), {range.attnum, range.lowest, range.highest});
    }
    catalog::Ledger("partitions")
        .put({reader, source}, {ObjectIdGetDatum(reader), ObjectIdGetDatum(source),
                                Int64GetDatum(partitions.digest), catalog::integers_datum(values)});
  }

  // Whether the table's records say nothing about the reader's rows. A table can keep its triggers for a
  // while after it has left.
  [[nodiscard]] bool is_stranger(Oid table) const {
    if (!now_) return !inheritors_.contains(table);
    return arrived.contains(table) || !(now_->leaves.contains(table) || accounted_.contains(table));
  }

  // Whether the captured changes to one of the source's tables are all that happened to it.
  [[nodiscard]] bool is_settled(Oid table) const {
    return !now_ || (now_->leaves.contains(table) && !arrived.contains(table) && !replaced_.contains(table));
  }

  // Whether pointers to its out-of-line values still hold. They do then until the transaction ends.
  [[nodiscard]] bool keeps_values(Oid table) const {
    const auto concerns = [&](const capture::TableEvent& event) { return event.table == table; };
    if (!is_settled(table) || std::ranges::any_of(events_, concerns)) return false;
    if (!now_) return true;
    PG(LockRelationOid(table, AccessShareLock));
    const pg::CatalogRow<FormData_pg_class> present(RELOID, table);
    return present && present->relfilenode == now_->leaves.at(table).file;
  }

  bool known = false;  // the list at the frontier
  bool differs = false;
  std::set<Oid> arrived;
  std::vector<Withdrawal> withdrawals;

 private:
  using Leaves = std::map<Oid, analyze::Leaf>;

  static Leaves decoded(const catalog::Integers& values) {
    Leaves leaves;
    for (auto next = values.begin(); next != values.end();) {
      analyze::Leaf leaf{static_cast<Oid>(next[0]), static_cast<Oid>(next[1]), {}};
      int64 ranges = next[2];
      for (next += 3; ranges-- > 0; next += 3)
        leaf.ranges.push_back({static_cast<int>(next[0]), next[1], next[2]});
      leaves[leaf.table] = leaf;
    }
    return leaves;
  }

  void compare(const Leaves& then) {
    differs = true;
    for (const capture::TableEvent& event : events_) {
      if (event.kind != capture::TableEvent::Moved) replaced_.insert(event.table);
    }
    accounted_ = replaced_;
    for (const capture::TableEvent& event : events_) {
      if (event.kind == capture::TableEvent::Filled) accounted_.erase(event.table);
    }
    for (const auto& [table, leaf] : then) {
      accounted_.insert(table);
      const auto present = now_->leaves.find(table);
      if (present == now_->leaves.end()) {
        withdrawals.push_back({leaf, std::nullopt});
      } else if (replaced_.contains(table) || !only_moved(events_, table, leaf.file, present->second.file)) {
        replaced_.insert(table);
        withdrawals.push_back({leaf, present->second});
      }
    }
    for (const auto& entry : now_->leaves) {
      if (!then.contains(entry.first)) arrived.insert(entry.first);
    }
  }

  Oid source_;
  std::shared_ptr<const analyze::Partitions> now_;
  std::vector<capture::TableEvent> events_;
  std::set<Oid> replaced_;
  std::set<Oid> inheritors_;  // of a source that is not partitioned, and itself
  std::set<Oid> accounted_;   // the partitions that it had at the frontier, or has gained empty
};

}  // namespace pg_trickle::changes
