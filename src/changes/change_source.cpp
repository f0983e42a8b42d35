#include "pg_trickle/changes/change_source.hpp"

#include "arrived.hpp"
#include "buffered.hpp"

namespace pg_trickle::changes {
namespace {

class AllChanges : public Changes {
 public:
  explicit AllChanges(Question question) : question_(std::move(question)) {}

  [[nodiscard]] const std::vector<Withdrawal>& withdrawals() const override {
    return membership_.withdrawals;
  }
  [[nodiscard]] bool has_events() const override { return membership_.differs; }
  [[nodiscard]] Times times() const override { return buffered_.times(); }
  void add(std::unique_ptr<ChangeSource> more) override {
    parts_.push_back(added_.emplace_back(std::move(more)).get());
  }
  void sift(Sieve sieve) override {
    buffered_.sift(sieve);
    arrived_.sift(std::move(sieve));
  }
  bool survey(TupleTableSlot* row, const Sieve& sieve) const override {
    return std::ranges::all_of(parts_, [&](const auto& part) { return part->survey(row, sieve); });
  }
  bool survey_truncated(TupleTableSlot* row, const Sieve& sieve) const override {
    return buffered_.survey_truncated(row, sieve);
  }

  [[nodiscard]] capture::Pending pending() const override {
    capture::Pending all{.rows = std::ssize(withdrawals())};
    if (question_.partitions && !membership_.known) all.gap = catalog::Gap{catalog::Gap::NoState};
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
  Question question_;
  BufferedChanges buffered_{question_};
  const Membership& membership_ = buffered_.membership();
  ArrivedPartitions arrived_{question_, membership_};
  std::vector<std::unique_ptr<ChangeSource>> added_;
  // The list of change sources.
  std::vector<const ChangeSource*> parts_{&buffered_, &arrived_};
};

}  // namespace

bool ChangeSource::survey(TupleTableSlot* row, const Sieve& sieve) const {
  return read(row, [&](TupleTableSlot* change) {
    const int sign = DatumGetInt32(change->tts_values[change->tts_tupleDescriptor->natts - 1]);
    sieve(change, {sign > 0 ? Origin::Inserted : Origin::Deleted});
  });
}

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

std::unique_ptr<Changes> open_changes(const Question& question) {
  return std::make_unique<AllChanges>(question);
}

}  // namespace pg_trickle::changes
