// A delta that is laid over a table's stored rows instead of being applied to them.
#pragma once

#include "pg_trickle/refresh/sinks.hpp"

namespace pg_trickle::refresh {

// Ends an attempt to fold changes into a read, which then runs the query itself.
struct Unfoldable : std::exception {
  explicit Unfoldable(catalog::Reason why) : reason(std::move(why)) {}
  catalog::Reason reason;
};

// It is held in no memory context, so that it can outlast a transaction.
class Overlay {
 public:
  // Has the table's live columns.
  struct Row {
    std::vector<char> bytes;
    int64 copies;
    [[nodiscard]] MinimalTuple tuple() const {
      return reinterpret_cast<MinimalTuple>(const_cast<char*>(bytes.data()));
    }
  };

  // What a scan gives as the ctid of an added row. No page has so many.
  static constexpr OffsetNumber kUnstoredOffset = MaxOffsetNumber + 1;

  void put(MinimalTuple row, int64 weight);
  void hide(ItemPointerData stored) { hidden_.push_back(number_of(stored)); }
  // Lays a later delta over this one. `taken_back` has how many copies of its added rows go, by their place.
  // False if a stored row is hidden twice. Only an overlay that was made in this way can tell what it hides.
  bool absorb(Overlay later, const std::map<size_t, int64>& taken_back);

  [[nodiscard]] bool hides(const ItemPointerData& stored) const {
    return std::ranges::binary_search(hidden_, number_of(stored));
  }
  [[nodiscard]] const std::vector<Row>& added() const { return added_; }
  [[nodiscard]] const std::vector<Row>& removed() const { return removed_; }
  [[nodiscard]] bool empty() const { return added_.empty() && removed_.empty(); }
  [[nodiscard]] int64 bytes() const { return bytes_ + std::ssize(hidden_) * int64{sizeof(uint64)}; }

 private:
  static uint64 number_of(const ItemPointerData& row) {
    return uint64{ItemPointerGetBlockNumberNoCheck(&row)} << 16 | row.ip_posid;
  }

  std::vector<Row> added_;
  std::vector<Row> removed_;
  std::vector<uint64> hidden_;
  int64 bytes_ = 0;
};

using Overlays = std::map<Oid, std::shared_ptr<const Overlay>>;

// Adds a delta of the stage to `overlay`, or unless it is `private_to_fold`, to a copy that takes its place.
// It throws Unfoldable once the overlay is larger than `room`.
std::unique_ptr<DeltaSink> sink_into(std::shared_ptr<const Overlay>& overlay, bool private_to_fold,
                                     const Storage& storage, size_t stage, int64 room);

}  // namespace pg_trickle::refresh
