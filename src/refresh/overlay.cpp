#include "pg_trickle/refresh/overlay.hpp"

#include <unordered_map>

#include "pg_trickle/refresh/row_finder.hpp"

namespace pg_trickle::refresh {
namespace {

// The delta's statement reads the stage through the overlay, which must therefore stay as it is until the
// end.
class OverlaySink final : public DeltaSink {
 public:
  OverlaySink(std::shared_ptr<const Overlay>& overlay, bool is_private, Oid table, Oid row_index, int64 room)
      : overlay_(overlay),
        is_private_(is_private),
        table_(table, NoLock),
        finder_(table_.get(), row_index, AccessShareLock),
        room_(room) {}

  void take(std::span<Netter::Version> versions) override {
    for (Netter::Version& version : versions) {
      if (version.stored.ip_posid == Overlay::kUnstoredOffset) ItemPointerSetInvalid(&version.stored);
      if (version.weight < 0) take_back_added(version);
      if (version.weight != 0) put(version);
      if (version.weight < 0) hide_stored(version);
      if (overlay_->bytes() + delta_.bytes() > room_) throw Unfoldable({catalog::Reason::OverlayFull});
    }
  }

  std::optional<catalog::RowCounts> finish() override {
    const auto target =
        is_private_ ? std::const_pointer_cast<Overlay>(overlay_) : std::make_shared<Overlay>(*overlay_);
    overlay_ = target;
    return target->absorb(std::move(delta_), taken_back_) ? std::optional(catalog::RowCounts{})
                                                          : std::nullopt;
  }

 private:
  // A value that is stored out of line may be vacuumed away while the overlay is still of use.
  void put(const Netter::Version& version) {
    const pg::AllocateIn scratch(scratch_.get());
    ExecClearTuple(bare_);
    for (int i = 0; i < columns_->natts; ++i) {
      auto* value = reinterpret_cast<varlena*>(DatumGetPointer(version.row->tts_values[i]));
      bare_->tts_isnull[i] = version.row->tts_isnull[i];
      const bool is_external =
          !bare_->tts_isnull[i] && TupleDescAttr(columns_, i)->attlen == -1 && VARATT_IS_EXTERNAL(value);
      bare_->tts_values[i] = PointerGetDatum(is_external ? PG(detoast_external_attr(value)) : value);
    }
    delta_.put(PG(ExecCopySlotMinimalTuple(ExecStoreVirtualTuple(bare_))), version.weight);
    scratch_.reset();
  }

  void hide_stored(Netter::Version& version) {
    const bool found = finder_.find(version, [&](ItemPointerData stored) {
      // One that is hidden already does not count.
      overlay_->hides(stored) ? static_cast<void>(--version.weight) : delta_.hide(stored);
    });
    if (!found) throw Unfoldable({catalog::Reason::RowMissing});
  }

  uint64 hash_of(TupleTableSlot* row) const {
    uint64 hash = 0;
    for (int i = 0; i < columns_->natts; ++i) {
      const auto* column = TupleDescAttr(columns_, i);
      hash = hash_combine64(
          hash, pg::hash_value(row->tts_values[i], row->tts_isnull[i], column->attbyval, column->attlen));
    }
    return hash;
  }

  TupleTableSlot* added_row(size_t place) {
    if (added_ == nullptr) added_ = pg::make_slot(columns_);
    PG(slot_getallattrs(ExecStoreMinimalTuple(overlay_->added()[place].tuple(), added_, false)));
    return added_;
  }

  // Removes what it can from the rows that earlier deltas added, but leaves one copy to a ctid that is known.
  void take_back_added(Netter::Version& version) {
    const int64 left = ItemPointerIsValid(&version.stored) ? -1 : 0;
    if (version.weight == left || overlay_->added().empty()) return;
    for (size_t place = places_.size(); place < overlay_->added().size(); ++place)
      places_.emplace(hash_of(added_row(place)), place);
    for (auto [candidate, end] = places_.equal_range(hash_of(version.row)); candidate != end; ++candidate) {
      const size_t place = candidate->second;
      TupleTableSlot* row = added_row(place);
      bool same = true;
      for (int i = 0; same && i < columns_->natts; ++i) same = pg::same_value(version.row, i, row, i);
      if (!same) continue;
      const int64 copies =
          std::min(left - version.weight, overlay_->added()[place].copies - taken_back_[place]);
      taken_back_[place] += copies;
      version.weight += copies;
    }
  }

  std::shared_ptr<const Overlay>& overlay_;
  bool is_private_;
  pg::OpenRelation table_;
  RowFinder finder_;
  TupleDesc columns_ = pg::live_columns(table_.get());
  TupleTableSlot* bare_ = PG(MakeSingleTupleTableSlot(columns_, &TTSOpsVirtual));
  TupleTableSlot* added_ = nullptr;
  pg::Arena scratch_;
  int64 room_;
  Overlay delta_;
  std::unordered_multimap<uint64, size_t> places_;  // of the overlay's added rows, by their hash
  std::map<size_t, int64> taken_back_;
};

int64 bytes_of(const Overlay::Row& row) { return std::ssize(row.bytes) + int64{sizeof row}; }

}  // namespace

std::unique_ptr<DeltaSink> sink_into(std::shared_ptr<const Overlay>& overlay, bool private_to_fold,
                                     const Storage& storage, size_t stage, int64 room) {
  return std::make_unique<OverlaySink>(overlay, private_to_fold, storage.tables[stage],
                                       storage.row_indexes[stage], room);
}

void Overlay::put(MinimalTuple row, int64 weight) {
  const char* first = reinterpret_cast<const char*>(row);
  bytes_ += bytes_of(
      (weight > 0 ? added_ : removed_).emplace_back(Row{{first, first + row->t_len}, std::abs(weight)}));
}

bool Overlay::absorb(Overlay later, const std::map<size_t, int64>& taken_back) {
  // From the end, so that no row moves before its turn.
  for (auto gone = taken_back.end(); gone != taken_back.begin();) {
    --gone;
    Row& row = added_[gone->first];
    row.copies -= gone->second;
    if (row.copies > 0) continue;
    bytes_ -= bytes_of(row);
    std::swap(row, added_.back());
    added_.pop_back();
  }
  std::ranges::move(later.added_, std::back_inserter(added_));
  std::ranges::move(later.removed_, std::back_inserter(removed_));
  bytes_ += later.bytes_;
  if (later.hidden_.empty()) return true;
  std::ranges::sort(later.hidden_);
  const auto first = hidden_.insert(hidden_.end(), later.hidden_.begin(), later.hidden_.end());
  std::ranges::inplace_merge(hidden_, first);
  return std::ranges::adjacent_find(hidden_) == hidden_.end();
}

}  // namespace pg_trickle::refresh
