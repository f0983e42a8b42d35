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

// When an entry was made. The locks of an event keep other transactions' records on one side of it.
struct Stamp {
  explicit Stamp(const capture::Entry& entry)
      : time(entry.written), transaction(entry.transaction), command(entry.command) {}
  [[nodiscard]] bool precedes(const Stamp& other) const {
    return transaction == other.transaction ? command < other.command : time < other.time;
  }

  TimestampTz time;
  int64 transaction;
  uint32 command;
};

using StampedEvents = std::vector<std::pair<Stamp, capture::TableEvent>>;

class Membership {
 public:
  Membership(const Request& request, const StampedEvents& events)
      : source_(request.capture.source.relid), now_(request.partitions) {
    for (const auto& [stamp, event] : events) {
      events_.push_back(event);
      if (event.kind == capture::TableEvent::Moved) continue;
      StampedEvents& own = turns_[event.table];
      const auto is_later = [&, &at = stamp](const auto& turn) { return at.precedes(turn.first); };
      own.emplace(std::ranges::find_if(own, is_later), stamp, event);
    }
    differs = !events_.empty();
    if (!now_) {
      std::ranges::copy(capture::member_tables(request.capture.source, NoLock),
                        std::inserter(inheritors_, inheritors_.end()));
      return;
    }
    std::optional<Leaves> then;
    catalog::Ledger("partitions").read({request.reader, source_}, [&](catalog::LedgerRow& row) {
      row.value();
      row.value();
      if (DatumGetInt64(row.datum()) != now_->digest || !events_.empty()) then = decoded(row.integers());
      known = true;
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

  // Whether the table is or was part of the source. One can keep its triggers for a while after it has left.
  [[nodiscard]] bool is_member(Oid table) const {
    return now_ ? now_->leaves.contains(table) || accounted_.contains(table) : inheritors_.contains(table);
  }

  // That of a record of the table, but for its kind. Nothing if the table was no part of the source then.
  [[nodiscard]] std::optional<Origin> origin_of(Oid table, const Stamp& stamp) const {
    if (!is_member(table)) return std::nullopt;
    // Whether its captured changes are all that happened to it.
    const bool is_settled =
        !now_ || (now_->leaves.contains(table) && !arrived.contains(table) && !replaced_.contains(table));
    Origin origin{.kind = Origin::Inserted,
                  .time = stamp.time,
                  .in_delta = is_settled,
                  .transaction = stamp.transaction};
    if (origin.in_delta) return origin;
    const auto turns = turns_of(table);
    const auto next =
        std::ranges::find_if(turns, [&](const auto& turn) { return stamp.precedes(turn.first); });
    const bool is_outside = next != turns.begin() ? std::prev(next)->second.kind == capture::TableEvent::Left
                                                  : next != turns.end() && newcomers_.contains(table);
    if (is_outside) return std::nullopt;
    origin.left = next != turns.end() ? next->first.time : now_->leaves.contains(table) ? 0 : DT_NOEND;
    if (origin.left == 0) origin.filled = filled_at(table);
    return origin;
  }

  [[nodiscard]] Origin origin_of_present(Oid table) const {
    return {.kind = Origin::Present, .time = filled_at(table), .filled = filled_at(table)};
  }

  void add_times(Times& times) const {
    for (const auto& [table, turns] : turns_) {
      for (size_t i = 0; i < turns.size(); ++i) {
        const auto kind = turns[i].second.kind;
        const TimestampTz time = turns[i].first.time;
        const bool is_filled = kind == capture::TableEvent::Filled;
        if (is_filled && (times.first_filled == 0 || time < times.first_filled)) times.first_filled = time;
        // Of one that has come with rows and gone, not even the records of a time when it began empty are
        // read.
        if (is_filled ? filled_at(table) != time
                      : kind == capture::TableEvent::Replaced && now_ && !is_member(table))
          times.unread.emplace_back(time, i + 1 < turns.size() ? turns[i + 1].first.time : DT_NOEND);
      }
    }
  }

  // The partitions that were attached with rows. The records of any other tell all that it has.
  [[nodiscard]] std::set<Oid> filled() const {
    std::set<Oid> tables;
    for (const auto& entry : turns_) {
      if (filled_at(entry.first) != 0) tables.insert(entry.first);
    }
    return tables;
  }

  // Whether pointers to its out-of-line values are worth following. They are then until the transaction ends.
  [[nodiscard]] bool keeps_values(Oid table) const {
    if (!now_) return true;
    if (!now_->leaves.contains(table)) return false;
    PG(LockRelationOid(table, AccessShareLock));
    const pg::CatalogRow<FormData_pg_class> present(RELOID, table);
    return present && present->relfilenode == now_->leaves.at(table).file;
  }

  [[nodiscard]] bool has_event(Oid table) const {
    return std::ranges::count(events_, table, &capture::TableEvent::table) > 0;
  }

  bool known = false;  // the list at the frontier
  bool differs = false;
  std::set<Oid> arrived;
  std::vector<Withdrawal> withdrawals;

 private:
  using Leaves = std::map<Oid, analyze::Leaf>;

  static Leaves decoded(const catalog::Integers& values) {
    Leaves leaves;
    for (size_t i = 0; i < values.size();) {
      analyze::Leaf leaf{static_cast<Oid>(values.at(i)), static_cast<Oid>(values.at(i + 1)), {}};
      int64 ranges = values.at(i + 2);
      for (i += 3; ranges-- > 0; i += 3)
        leaf.ranges.push_back({static_cast<int>(values.at(i)), values.at(i + 1), values.at(i + 2)});
      leaves[leaf.table] = leaf;
    }
    return leaves;
  }

  [[nodiscard]] std::span<const StampedEvents::value_type> turns_of(Oid table) const {
    const auto found = turns_.find(table);
    return found != turns_.end() ? found->second : std::span<const StampedEvents::value_type>();
  }

  [[nodiscard]] TimestampTz filled_at(Oid table) const {
    const auto turns = turns_of(table);
    const bool filled = !turns.empty() && turns.back().second.kind == capture::TableEvent::Filled;
    return filled && now_ && now_->leaves.contains(table) ? turns.back().first.time : 0;
  }

  void compare(const Leaves& then) {
    differs = true;
    for (const capture::TableEvent& event : events_) {
      if (event.kind != capture::TableEvent::Moved) replaced_.insert(event.table);
      if (event.kind == capture::TableEvent::Replaced) accounted_.insert(event.table);
      if (!then.contains(event.table)) newcomers_.insert(event.table);
    }
    for (const capture::TableEvent& event : events_) {
      if (event.kind == capture::TableEvent::Filled) accounted_.erase(event.table);
    }
    for (const auto& [table, leaf] : then) {
      accounted_.insert(table);
      const auto present = now_->leaves.find(table);
      const TimestampTz time = turns_of(table).empty() ? DT_NOEND : turns_of(table).front().first.time;
      if (present == now_->leaves.end()) {
        withdrawals.push_back({leaf, std::nullopt, time});
      } else if (replaced_.contains(table) || !only_moved(events_, table, leaf.file, present->second.file)) {
        replaced_.insert(table);
        withdrawals.push_back({leaf, present->second, time});
      }
    }
    for (const auto& entry : now_->leaves) {
      if (!then.contains(entry.first)) arrived.insert(entry.first);
    }
  }

  Oid source_;
  std::shared_ptr<const analyze::Partitions> now_;
  std::vector<capture::TableEvent> events_;
  std::map<Oid, StampedEvents> turns_;  // the events that changed each table's rows, in order
  std::set<Oid> replaced_;
  std::set<Oid> newcomers_;   // no part of the source until their first turn
  std::set<Oid> inheritors_;  // of a source that is not partitioned, and itself
  std::set<Oid> accounted_;   // the partitions that it had at the frontier, or has gained empty
};

}  // namespace pg_trickle::changes
