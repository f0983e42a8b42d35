#include "pg_trickle/immediate/fold.hpp"

#include "pg_trickle/frozen/freezing.hpp"
#include "pg_trickle/pg/budget.hpp"

namespace pg_trickle::immediate {
namespace {

class IntoOverlays final : public refresh::Destination {
 public:
  IntoOverlays(refresh::Compiled& compiled, refresh::Overlays& overlays)
      : compiled_(compiled), overlays_(overlays) {}

  void fold(Backlog& backlog, frozen::Freezing* freezing) {
    backlog.work.freezing = freezing;
    refresh::run_stages(compiled_, backlog.work, *this);
  }

  [[nodiscard]] bool writes() const override { return false; }

  void around_stage(size_t stage, const std::function<void()>& run) override {
    const std::shared_ptr<const Overlay>& overlay = overlays_.at(compiled_.storage.tables[stage]);
    is_private_ = overlay.use_count() == 1;
    run();
    room_ -= overlay->bytes();
  }

  std::unique_ptr<refresh::DeltaSink> sink_for(size_t stage) override {
    return sink_into(overlays_.at(compiled_.storage.tables[stage]), is_private_, compiled_.storage, stage,
                     room_);
  }

 private:
  refresh::Compiled& compiled_;
  refresh::Overlays& overlays_;
  bool is_private_ = false;  // no cursor or later table holds the stage's overlay
  int64 room_ = room_for_fold();
};

}  // namespace

// Every session can be reading at once, so each gets a small part of what a refresh may use.
int64 room_for_fold() {
  constexpr int64 kFoldsPerPipeline = 16;
  return pg::limit_bytes(pg::Component::DeltaPipeline) / kFoldsPerPipeline;
}

void fold(refresh::Compiled& compiled, Backlog& backlog, refresh::Overlays& overlays) {
  IntoOverlays(compiled, overlays).fold(backlog, frozen::Freezing::of(compiled, false).get());
}

std::shared_ptr<const Overlay> fold_filtered(refresh::Compiled& compiled, frozen::Period period) {
  std::shared_ptr<const Overlay> filtered;
  if (!period || IsInParallelMode()) return nullptr;
  try {
    Backlog backlog(compiled, nullptr, std::nullopt, true);
    pg::succeeds([&] {
      // What an IMMEDIATE source has yet to store may or may not reach a freezing row.
      refresh::Overlays overlays;
      for (const Oid stage : compiled.storage.tables) overlays[stage] = std::make_shared<Overlay>();
      const refresh::InContext upstream({.stored = {{.tables = compiled.followed}}, .fold = {{&overlays}}});
      const auto freezing = frozen::Freezing::of(compiled, false);
      IntoOverlays(compiled, overlays).fold(backlog, freezing.get());
      if (freezing->filtered() == period) filtered = overlays.at(compiled.definition.table);
    });
    backlog.require_retained();
  } catch (const Unfoldable&) {
    return nullptr;
  }
  return filtered;
}

}  // namespace pg_trickle::immediate
