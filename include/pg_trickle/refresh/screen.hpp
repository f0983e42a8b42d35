// Keeps a stage's statement away from the rows that it must not decide, and sees to those itself.
//
// Frozen rows are left alone. A delta knows nothing of a withdrawn partition, so what it says of that part of
// the stage is dropped, and the part is derived again. Rows that freeze apart from the delta are settled
// last. These concern different rows, so together they are one netted delta.
#pragma once

#include "pg_trickle/refresh/cursor.hpp"
#include "pg_trickle/refresh/sinks.hpp"
#include "pg_trickle/refresh/stages.hpp"

namespace pg_trickle::refresh {

// It needs an SPI connection.
class Screen {
 public:
  enum Statement { Delta, Recompute, WholeQuery };
  Screen(Compiled& compiled, const Work& work, size_t stage, Statement statement);

  [[nodiscard]] bool is_needed() const { return dropped_.has_value(); }
  // For a Recompute that reads no more than it must.
  [[nodiscard]] std::unique_ptr<Cursor> open_recompute() const;
  [[nodiscard]] std::unique_ptr<DeltaSink> around(std::unique_ptr<DeltaSink> sink) const;

 private:
  class Sink;
  // False if a part could not be derived.
  bool rederive_withdrawn(DeltaSink& sink) const;

  Compiled& compiled_;
  Freezing* freezing_;
  size_t stage_;
  std::span<const WithdrawnPart> withdrawn_;
  std::optional<delta::Expr> dropped_;
};

// Gives the sink the netted rows of a statement for that stage.
void feed(Compiled& compiled, size_t stage, const std::string& sql, DeltaSink& sink);

}  // namespace pg_trickle::refresh
