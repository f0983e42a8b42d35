#include "pg_trickle/immediate/fold.hpp"

#include "pg_trickle/frozen/freezing.hpp"
#include "pg_trickle/pg/budget.hpp"

namespace pg_trickle::immediate {
namespace {

// Every session can be reading at once, so each gets a small part of what a refresh may use.
constexpr int64 kFoldsPerPipeline = 16;

class Overlays final : public refresh::Destination {
 public:
  explicit Overlays(refresh::Compiled& compiled) : compiled_(compiled) {}

  // The stream table's.
  std::shared_ptr<const Overlay> fold(Backlog& backlog, frozen::Freezing* freezing) {
    const refresh::InContext folding({.fold = {{compiled_.definition.table, &passed_}}});
    backlog.work.freezing = freezing;
    refresh::run_stages(compiled_, backlog.work, *this);
    return current_;
  }

  [[nodiscard]] bool writes() const override { return false; }

  // Even a stage that is unchanged gets one, since saved plans expect it.
  void around_stage(size_t stage, const std::function<void()>& run) override {
    current_ = std::make_shared<Overlay>();
    run();
    room_ -= current_->bytes();
    passed_[compiled_.storage.tables[stage]] = current_;
  }

  std::unique_ptr<refresh::DeltaSink> sink_for(size_t stage) override {
    return sink_into(*current_, compiled_.storage, stage, room_);
  }

 private:
  refresh::Compiled& compiled_;
  std::shared_ptr<Overlay> current_;
  std::map<Oid, std::shared_ptr<const Overlay>> passed_;
  int64 room_ = pg::limit_bytes(pg::Component::DeltaPipeline) / kFoldsPerPipeline;
};

}  // namespace

std::shared_ptr<const Overlay> fold(refresh::Compiled& compiled, Backlog& backlog) {
  const refresh::AsOwner owner(compiled.definition);
  return Overlays(compiled).fold(backlog, frozen::Freezing::of(compiled, false).get());
}

std::shared_ptr<const Overlay> fold_filtered(refresh::Compiled& compiled, frozen::Period period) {
  std::shared_ptr<const Overlay> filtered;
  if (!period || IsInParallelMode()) return nullptr;
  try {
    Backlog backlog(compiled, nullptr, true);
    pg::succeeds([&] {
      // What an IMMEDIATE source has yet to store may or may not reach a freezing row.
      const refresh::InContext upstream({.stored = {{.tables = compiled.followed}}});
      const auto freezing = frozen::Freezing::of(compiled, false);
      auto overlay = Overlays(compiled).fold(backlog, freezing.get());
      if (freezing->filtered() == period) filtered = std::move(overlay);
    });
    backlog.require_retained();
  } catch (const Unfoldable&) {
    return nullptr;
  }
  return filtered;
}

}  // namespace pg_trickle::immediate
