// The changes that capture has recorded, wherever they wait: in the source's buffer, in the intake, or in
// this transaction's memory. Reading them writes nothing, and needs no transaction id.
#pragma once

#include "membership.hpp"
#include "removed_values.hpp"

namespace pg_trickle::changes {

// Turns records into signed rows.
class RowDecoder {
 public:
  using RecordVisitor = std::function<void(std::string_view, const Stamp&)>;
  // Visits every pending record. False if they turned out incomplete.
  using Records = std::function<bool(const RecordVisitor&)>;

  RowDecoder(const Request& request, const Membership& membership, Extent extent, TupleTableSlot* row,
             const ChangeSource::Visitor& visit, Records records, std::optional<Stamp> truncation)
      : request_(request),
        membership_(membership),
        extent_(extent),
        row_(row),
        visit_(visit),
        records_(std::move(records)),
        truncation_(truncation) {}

  bool run() {
    return each_record([&](std::string_view record, const Stamp& stamp) { decode(record, stamp); });
  }

 private:
  bool each_record(const RecordVisitor& parse) {
    const bool whole = records_([&](std::string_view record, const Stamp& stamp) {
      if (complete_ && !capture::well_formed([&] { parse(record, stamp); })) complete_ = false;
    });
    return complete_ = complete_ && whole;
  }

  void decode(std::string_view record, const Stamp& stamp) {
    if (reader_.open(record)) located_ = false;
    table_ = reader_.table() != InvalidOid ? reader_.table() : request_.capture.source.relid;
    std::optional<Origin> origin = membership_.origin_of(table_, stamp);
    const bool is_truncated = truncation_ && stamp.precedes(*truncation_);
    if (!origin || (!origin->in_delta && extent_ == Extent::Delta) ||
        is_truncated != (extent_ == Extent::Truncated))
      return;
    if (truncation_ && is_truncated) origin->left = truncation_->time;
    if (!std::exchange(located_, true)) locate_columns();
    for (capture::Change change{}; complete_ && (change = reader_.next()) != capture::Change::None;) {
      const bool update = change == capture::Change::Update;
      origin->cancels_out = update && leaves_wanted_columns();
      if (origin->cancels_out && extent_ == Extent::Delta) continue;
      origin->kind = update ? Origin::Old : Origin::Deleted;
      if (change != capture::Change::Insert) emit(reader_.before(), -1, *origin);
      origin->kind = update ? Origin::New : Origin::Inserted;
      if (change != capture::Change::Delete) emit(reader_.after(), 1, *origin);
      if (std::exchange(allocated_, false)) values_.reset();
    }
  }

  // It was captured for another reader, and its two rows would only cancel out.
  [[nodiscard]] bool leaves_wanted_columns() const {
    const auto is_same = [&](size_t position) { return reader_.after()[position].tag == capture::Tag::Same; };
    return std::ranges::all_of(positions_, is_same);
  }

  void locate_columns() {
    const std::vector<int>& stored = reader_.columns();
    positions_.clear();
    for (const int attnum : request_.columns) {
      if (attnum == delta::kPartitionAttnum) continue;
      const auto found = std::ranges::find(stored, attnum);
      complete_ = complete_ && found != stored.end();
      positions_.push_back(found - stored.begin());
    }
  }

  // The slot still has an update's old row when its new one comes.
  void emit(const capture::RecordReader::Row& values, int sign, const Origin& origin) {
    ExecClearTuple(row_);
    int count = static_cast<int>(positions_.size());
    for (int i = 0; i < count; ++i) {
      const capture::RecordValue& value = values[positions_[i]];
      if (value.tag == capture::Tag::Same) continue;
      row_->tts_isnull[i] = value.tag == capture::Tag::Null;
      row_->tts_values[i] =
          row_->tts_isnull[i] ? 0 : to_datum(value, *TupleDescAttr(row_->tts_tupleDescriptor, i));
    }
    if (positions_.size() < request_.columns.size()) {
      row_->tts_values[count] = ObjectIdGetDatum(table_);
      row_->tts_isnull[count++] = false;
    }
    row_->tts_values[count] = Int32GetDatum(sign);
    row_->tts_isnull[count] = false;
    ExecStoreVirtualTuple(row_);
    if (complete_) visit_(row_, origin);
  }

  Datum to_datum(const capture::RecordValue& value, const FormData_pg_attribute& column) {
    complete_ = complete_ && capture::fits_column(value, column);
    if (!complete_) return 0;
    if (column.attbyval) {
      // Bits beyond the type's width can differ between two Datums of one value.
      Datum stored = 0;
      store_att_byval(&stored, Int64GetDatum(value.integer), column.attlen);
      return fetch_att(&stored, true, column.attlen);
    }
    allocated_ = true;
    if (value.tag == capture::Tag::Pointer) return follow(value.pointer);
    void* aligned = PG(MemoryContextAlloc(values_.get(), value.bytes.size()));
    std::memcpy(aligned, value.bytes.data(), value.bytes.size());
    return PointerGetDatum(aligned);
  }

  Datum follow(std::string_view pointer) {
    complete_ = complete_ && membership_.keeps_values(table_);
    if (!removed_) {
      RemovedValues& removed = removed_.emplace();
      each_record([&](std::string_view record, const Stamp&) { complete_ = removed.collect(record); });
    }
    const pg::AllocateIn with_the_row(values_.get());
    const Datum value =
        complete_ ? removed_->fetch(pointer, truncation_ || membership_.has_event(table_)) : 0;
    complete_ = value != 0;
    return value;
  }

  const Request& request_;
  const Membership& membership_;
  Extent extent_;
  TupleTableSlot* row_;
  const ChangeSource::Visitor& visit_;
  Records records_;
  std::optional<Stamp> truncation_;  // the records before it no longer count
  capture::RecordReader reader_;
  std::vector<size_t> positions_;
  pg::Arena values_;
  std::optional<RemovedValues> removed_;
  Oid table_ = InvalidOid;  // of the current record
  bool located_ = false;
  bool allocated_ = false;
  bool complete_ = true;
};

class BufferedChanges : public ChangeSource {
 public:
  explicit BufferedChanges(const Request& request) : request_(request), membership_(request, look_through()) {
    membership_.add_times(times_);
  }

  [[nodiscard]] capture::Pending pending() const override { return pending_; }
  [[nodiscard]] const Membership& membership() const { return membership_; }
  [[nodiscard]] Times times() const { return times_; }

  bool read(TupleTableSlot* row, Extent extent, const Visitor& visit) const override {
    if (extent == Extent::Truncated && !truncation_) return true;
    if (truncation_ && (extent == Extent::Delta || extent == Extent::Recorded)) return false;
    Snapshot snapshot = GetActiveSnapshot();
    const auto records = [&](const RowDecoder::RecordVisitor& each) {
      if (!kept_) return read_records(snapshot, each);
      capture::ByteReader rest(*kept_);
      for (const Stamp& stamp : stamps_) each(rest.take(rest.varint()), stamp);
      return true;
    };
    return RowDecoder(request_, membership_, extent, row, visit, records, truncation_).run();
  }

  static catalog::Gap::Cause cause_in(const capture::Entry& gap) {
    catalog::Gap::Cause cause{};
    std::memcpy(&cause, gap.record.data(), std::min(sizeof cause, gap.record.size()));
    return cause;
  }

  void note_gap(const capture::Entry& gap) {
    if (!pending_.gap) pending_.gap = catalog::gap_in(request_.capture.source.relid, cause_in(gap));
    if (cause_in(gap) != catalog::Gap::SourceTruncated) {
      times_.has_other_gap = true;
    } else if (!truncation_ || truncation_->precedes(Stamp(gap))) {
      times_.last_truncated = truncation_.emplace(gap).time;
    }
  }

  // Keeps the records while they are few, so that read() need not go through the buffers again.
  StampedEvents look_through() {
    StampedEvents events;
    capture::Pending& pending = pending_;
    const Oid source = request_.capture.source.relid;
    const auto own = static_cast<int64>(GetTopFullTransactionIdIfAny().value);
    std::string kept;
    bool all_kept = true;
    const bool whole = read_entries([&](const capture::Entry& entry) {
      pending.rows += std::max(entry.changes, 0);
      if (pending.oldest == 0 || entry.written < pending.oldest) pending.oldest = entry.written;
      if (entry.transaction != own) times_.newest = std::max(times_.newest, entry.written);
      if (entry.changes == capture::Entry::Event) {
        events.emplace_back(entry, capture::event_in(entry));
        return;
      }
      if (entry.changes == capture::Entry::Gap) note_gap(entry);
      all_kept = all_kept && entry.changes > 0 &&
                 kept.size() + entry.record.size() + stamps_.size() * sizeof(Stamp) <
                     static_cast<size_t>(work_mem) * 1024 / 4;
      if (!all_kept) return;
      stamps_.emplace_back(entry);
      std::array<char, capture::kMaxVarintBytes> length{};
      kept.append(length.data(), capture::put_varint(length.data(), entry.record.size()))
          .append(entry.record);
    });
    if (!whole) pending.gap = catalog::gap_in(source, catalog::Gap::BufferLost);
    times_.has_other_gap = times_.has_other_gap || !whole;
    if (whole && all_kept) kept_ = std::move(kept);
    return events;
  }

  bool read_entries(const std::function<void(const capture::Entry&)>& visit,
                    Snapshot snapshot = GetActiveSnapshot()) const {
    if (!request_.entries) return capture::read_entries(request_.capture, request_.since, snapshot, visit);
    std::ranges::for_each(*request_.entries, visit);
    return true;
  }

  bool read_records(Snapshot snapshot, const RowDecoder::RecordVisitor& visit) const {
    bool gap = false;
    const auto each = [&](const capture::Entry& entry) {
      gap = gap || (entry.changes == capture::Entry::Gap && cause_in(entry) != catalog::Gap::SourceTruncated);
      if (!gap && entry.changes > 0) visit(entry.record, Stamp(entry));
    };
    return read_entries(each, snapshot) && !gap;
  }

  const Request& request_;
  capture::Pending pending_;
  std::optional<std::string> kept_;  // each record after its length
  std::vector<Stamp> stamps_;        // of those
  Times times_;
  std::optional<Stamp> truncation_;  // the last
  Membership membership_;            // made last, by look_through()
};

}  // namespace pg_trickle::changes
