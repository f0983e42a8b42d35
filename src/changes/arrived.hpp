// The partitions that were created or attached since the frontier: their present rows, as additions, in place
// of whatever was captured of them.
#pragma once

#include "membership.hpp"
#include "pg_trickle/pg/relations.hpp"

namespace pg_trickle::changes {

class ArrivedPartitions : public ChangeSource {
 public:
  ArrivedPartitions(const Question& question, const Membership& membership)
      : question_(question), membership_(membership) {}

  // One for each that may have rows: reading them is never dearer than a recompute.
  [[nodiscard]] capture::Pending pending() const override {
    return {.rows = std::ranges::count_if(membership_.arrived, pg::may_have_rows)};
  }

  void sift(Sieve sieve) { sieve_ = std::move(sieve); }

  bool read(TupleTableSlot* row, const Visitor& visit) const override {
    for (const Oid partition : membership_.arrived) {
      const Origin origin = membership_.origin_of_present(partition);
      read_partition(partition, row, [&](TupleTableSlot* present) {
        if (!sieve_ || sieve_(present, origin)) visit(present);
      });
    }
    return true;
  }

  // The records of any other partition tell all that it has.
  bool survey(TupleTableSlot* row, const Sieve& sieve) const override {
    for (const Oid partition : membership_.with_events()) {
      const Origin origin = membership_.origin_of_present(partition);
      if (origin.filled != 0)
        read_partition(partition, row, [&](TupleTableSlot* present) { sieve(present, origin); });
    }
    return true;
  }

 private:
  void read_partition(Oid partition, TupleTableSlot* row, const Visitor& visit) const {
    const pg::OpenRelation table(partition, AccessShareLock);
    // A partition may order its columns unlike the source.
    std::vector<int> positions;
    for (const int attnum : question_.columns) {
      const char* name =
          PG(get_attname(question_.capture.source.relid, static_cast<AttrNumber>(attnum), true));
      positions.push_back(attnum == delta::kPartitionAttnum ? -1 : PG(get_attnum(partition, name)) - 1);
    }
    TupleTableSlot* stored = PG(table_slot_create(table.get(), nullptr));
    TableScanDesc scan = PG(table_beginscan(table.get(), GetActiveSnapshot(), 0, nullptr));
    while (PG(table_scan_getnextslot(scan, ForwardScanDirection, stored))) {
      PG(slot_getallattrs(stored));
      ExecClearTuple(row);
      for (size_t i = 0; i < positions.size(); ++i) {
        row->tts_values[i] =
            positions[i] < 0 ? ObjectIdGetDatum(partition) : stored->tts_values[positions[i]];
        row->tts_isnull[i] = positions[i] >= 0 && stored->tts_isnull[positions[i]];
      }
      row->tts_values[positions.size()] = Int32GetDatum(1);
      row->tts_isnull[positions.size()] = false;
      visit(ExecStoreVirtualTuple(row));
    }
    PG(ExecDropSingleTupleTableSlot(stored));
    PG(table_endscan(scan));
  }

  const Question& question_;
  const Membership& membership_;
  Sieve sieve_;
};

}  // namespace pg_trickle::changes
