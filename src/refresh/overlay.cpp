#include "pg_trickle/refresh/overlay.hpp"

#include "pg_trickle/refresh/row_finder.hpp"

namespace pg_trickle::refresh {
namespace {

class OverlaySink final : public DeltaSink {
 public:
  OverlaySink(Overlay& overlay, Oid table, Oid row_index, int64 room)
      : overlay_(overlay),
        table_(table, NoLock),
        finder_(table_.get(), row_index, AccessShareLock),
        room_(room) {}

  void take(std::span<Netter::Version> versions) override {
    for (Netter::Version& version : versions) {
      ExecClearTuple(bare_);
      std::copy_n(version.row->tts_values, columns_->natts, bare_->tts_values);
      std::copy_n(version.row->tts_isnull, columns_->natts, bare_->tts_isnull);
      MinimalTuple row = PG(ExecCopySlotMinimalTuple(ExecStoreVirtualTuple(bare_)));
      overlay_.put(row, version.weight);
      pfree(row);
      if (version.weight < 0 &&
          !finder_.find(version, [&](ItemPointerData stored) { overlay_.hide(stored); }))
        throw Unfoldable({catalog::Reason::RowMissing});
      if (overlay_.bytes() > room_) throw Unfoldable({catalog::Reason::OverlayFull});
    }
  }

  std::optional<catalog::RowCounts> finish() override {
    return overlay_.seal() ? std::optional(catalog::RowCounts{}) : std::nullopt;
  }

 private:
  Overlay& overlay_;
  pg::OpenRelation table_;
  RowFinder finder_;
  TupleDesc columns_ = pg::live_columns(table_.get());
  TupleTableSlot* bare_ = PG(MakeSingleTupleTableSlot(columns_, &TTSOpsVirtual));
  int64 room_;
};

}  // namespace

std::unique_ptr<DeltaSink> sink_into(Overlay& overlay, const Storage& storage, size_t stage, int64 room) {
  return std::make_unique<OverlaySink>(overlay, storage.tables[stage], storage.row_indexes[stage], room);
}

void Overlay::put(MinimalTuple row, int64 weight) {
  const char* first = reinterpret_cast<const char*>(row);
  (weight > 0 ? added_ : removed_).push_back({{first, first + row->t_len}, std::abs(weight)});
  bytes_ += int64{row->t_len} + int64{sizeof(Row)};
}

bool Overlay::seal() {
  std::ranges::sort(hidden_);
  return std::ranges::adjacent_find(hidden_) == hidden_.end();
}

}  // namespace pg_trickle::refresh
