// Writes and runs statements about a stream table's rows, as its owner and over an SPI connection.
#pragma once

#include "pg_trickle/delta/builder.hpp"
#include "pg_trickle/frozen/keys.hpp"

namespace pg_trickle::frozen {

using delta::ColumnList;
using delta::Rel;
using delta::united;
using delta::operator+;

// Follows from the two being equal, in a form that an index on the first serves.
inline delta::Expr indexable_match(const delta::Type& type, delta::ColumnId indexed, delta::ColumnId sought) {
  return delta::sql("{} OR ({} IS NULL AND {} IS NULL)",
                    equal(type, delta::reference(indexed), delta::reference(sought)), indexed, sought);
}

// A Rel belongs to the statement that is being written, which query() or apply() ends.
class Table {
 public:
  explicit Table(Keys& keys) : keys(keys) { begin_statement(); }

  Keys& keys;
  const ColumnList& columns = keys.plan.stages.back().columns;

  delta::Builder& builder() { return *builder_; }
  [[nodiscard]] delta::Expr frozen_in(const Periods& periods) const {
    return keys.frozen_in(periods).on_stage(keys.last);
  }
  Rel stored(const delta::Exprs& tests) { return filter(make(builder().stored(columns)), tests); }
  // The rows whose `key` is, or is not, that of one of `others`, which may have another name for it.
  Rel having(const Rel& rows, const ColumnList& key, const Rel& others);
  Rel lacking(const Rel& rows, const ColumnList& key, const Rel& others, const ColumnList* theirs = nullptr);
  // The keys that pass `test`, an aggregate of {0}: `count` for a row that is given, and less that for one
  // that is taken.
  Rel balance(const ColumnList& key, Rel given, Rel taken, const delta::Expr& count, const std::string& test);

  std::string query(const Rel& rows, const ColumnList& items);
  // A failure leaves the transaction usable, and comes before any row.
  void run(const std::string& sql, const std::function<void(TupleTableSlot*)>& visit) const;
  bool any(const Rel& rows);
  // Gives the sink what has been added to and removed from the builder.
  void apply(refresh::DeltaSink& sink);

 private:
  [[nodiscard]] delta::Exprs same(const ColumnList& key, const ColumnList& a, const ColumnList& b) const;
  void begin_statement() {
    builder_.emplace(keys.plan, keys.plan.stages.back(), keys.plan.stages.back().inputs);
  }

  std::optional<delta::Builder> builder_;
};

// Rows of the stream table or a stage, and `extra` columns, which later statements can read.
class Rows : public pg::RowStore {
 public:
  using Extra = std::vector<std::pair<const char*, Oid>>;
  Rows(Table& table, const char* name, const Extra& extra = {}, std::optional<size_t> stage = {});
  void insert(const Rel& rows);
  Rel read(const ColumnList& extra = {});

 private:
  Table& table_;
  delta::Named named_;
};

}  // namespace pg_trickle::frozen
