#include "pg_trickle/changes/change_source.hpp"

#include "arrived.hpp"
#include "buffered.hpp"

namespace pg_trickle::changes {
namespace {

class AllChanges : public Changes {
 public:
  explicit AllChanges(Request request) : request_(std::move(request)) {}

  [[nodiscard]] const std::vector<Withdrawal>& withdrawals() const override {
    return membership_.withdrawals;
  }
  [[nodiscard]] bool has_events() const override { return membership_.differs; }
  [[nodiscard]] Times times() const override { return buffered_.times(); }
  void add(std::unique_ptr<ChangeSource> more) override {
    parts_.push_back(added_.emplace_back(std::move(more)).get());
  }
  void keep_only(Filter keeps) override { keeps_ = std::move(keeps); }

  [[nodiscard]] capture::Pending pending() const override {
    capture::Pending all{.rows = std::ssize(withdrawals())};
    if (request_.partitions && !membership_.known) all.gap = catalog::Gap{catalog::Gap::NoState};
    for (const auto& part : parts_) {
      const capture::Pending pending = part->pending();
      all.rows += pending.rows;
      if (all.oldest == 0 || (pending.oldest != 0 && pending.oldest < all.oldest))
        all.oldest = pending.oldest;
      if (!all.gap) all.gap = pending.gap;
    }
    return all;
  }

  bool read(TupleTableSlot* row, Extent extent, const Visitor& visit) const override {
    if (extent != Extent::Delta || !keeps_)
      return std::ranges::all_of(parts_, [&](const auto& part) { return part->read(row, extent, visit); });
    return read(row, Extent::Recorded, [&](TupleTableSlot* change, const Origin& origin) {
      if (keeps_(change, origin)) visit(change, origin);
    });
  }

 private:
  Request request_;
  Filter keeps_;
  BufferedChanges buffered_{request_};
  const Membership& membership_ = buffered_.membership();
  ArrivedPartitions arrived_{request_, membership_};
  std::vector<std::unique_ptr<ChangeSource>> added_;
  // The list of change sources.
  std::vector<const ChangeSource*> parts_{&buffered_, &arrived_};
};

}  // namespace

bool remembered_on(Oid reader, Oid source, Snapshot snapshot) {
  return catalog::Ledger("partitions").unchanged_since({reader, source}, snapshot);
}

bool are_remembered(Oid reader, Oid source, const analyze::Partitions& partitions) {
  bool same = false;
  catalog::Ledger("partitions").read({reader, source}, [&](catalog::LedgerRow& row) {
    row.value();
    row.value();
    same = DatumGetInt64(row.datum()) == partitions.digest;
  });
  return same;
}

void remember_partitions(Oid reader, Oid source, const analyze::Partitions& partitions) {
  if (!are_remembered(reader, source, partitions)) Membership::remember(reader, source, partitions);
}

std::unique_ptr<Changes> open_changes(const Request& request) {
  return std::make_unique<AllChanges>(request);
}

}  // namespace pg_trickle::changes
