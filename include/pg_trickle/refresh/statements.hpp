// Runs the statements of one stage's delta, on the active snapshot. They write nothing. It needs an SPI
// connection.
#pragma once

#include "pg_trickle/delta/builder.hpp"
#include "pg_trickle/refresh/compiled.hpp"
#include "pg_trickle/refresh/cursor.hpp"

namespace pg_trickle::refresh {

// Of the inputs that have changed.
using Deltas = std::map<delta::Input, std::unique_ptr<pg::RowStore>>;

// A plan freezes the sizes that it was made for, so a stage's plans are kept per order of magnitude.
std::string plan_key(Compiled& compiled, size_t stage, const Deltas& deltas);

// A stage's columns, and a weight.
TupleDesc weighted_columns(const Compiled& compiled, size_t stage);

class Statements final : public delta::Steps, pg::Scope {
 public:
  // The `deltas` of the `changed` inputs must be published. `key` tells apart the plans that these need.
  Statements(Compiled& compiled, size_t stage, delta::Changed changed, const Deltas& deltas, std::string key);

  // Runs those that come before the delta's, as Rule::prepare() does.
  std::optional<delta::Variant> prepare();
  // It reads what those left, so it must not outlive this.
  std::unique_ptr<Cursor> open_delta(const delta::Variant& variant);

  delta::Variant bind(const std::string& name,
                      const std::function<std::string(delta::Builder&)>& query) override;
  int64_t advance(const std::string& label, const std::string& name, const std::string& total,
                  const std::function<void(delta::Builder&)>& write) override;
  [[nodiscard]] int64_t stored_rows() const override;

 private:
  std::unique_ptr<Cursor> open(const std::string& label, const std::function<std::string()>& sql,
                               Cursor::Options options);
  [[nodiscard]] pg::RowStore* rows_named(std::string_view name) const;

  Compiled& compiled_;
  size_t index_;
  const delta::Stage& stage_;
  delta::Changed changed_;
  const Deltas& deltas_;
  std::string key_;
  TupleDesc weighted_ = nullptr;
  std::map<std::string, std::unique_ptr<pg::RowStore>> named_;
};

}  // namespace pg_trickle::refresh
