#include "pg_trickle/changes/change_source.hpp"

#include "buffered.hpp"

namespace pg_trickle::changes {
namespace {

class AllChanges : public ChangeSource {
 public:
  explicit AllChanges(const Question& question) {
    // The list of change sources.
    parts_.push_back(std::make_unique<BufferedChanges>(question));
  }

  [[nodiscard]] capture::Pending pending() const override {
    capture::Pending all;
    for (const auto& part : parts_) {
      const capture::Pending pending = part->pending();
      all.rows += pending.rows;
      if (all.oldest == 0 || (pending.oldest != 0 && pending.oldest < all.oldest))
        all.oldest = pending.oldest;
      if (!all.gap) all.gap = pending.gap;
    }
    return all;
  }

  bool read(TupleTableSlot* row, const Visitor& visit) const override {
    return std::ranges::all_of(parts_, [&](const auto& part) { return part->read(row, visit); });
  }

 private:
  std::vector<std::unique_ptr<ChangeSource>> parts_;
};

}  // namespace

std::unique_ptr<ChangeSource> open_changes(const Question& question) {
  return std::make_unique<AllChanges>(question);
}

}  // namespace pg_trickle::changes
