// The rows of a stage's SQL, on the active snapshot. It needs an SPI connection.
#pragma once

#include "pg_trickle/refresh/planning.hpp"
#include "pg_trickle/refresh/sinks.hpp"

namespace pg_trickle::refresh {

class Cursor : pg::Scope {
 public:
  struct Options {
    PlannerHints hints{};
    bool all_at_once = false;  // for SQL that is not sorted, and may fail
    // Sees a query's error before it is thrown.
    std::function<void(const pg::Error&)> on_failure{};
  };

  // Fetches the first rows, for which sorted SQL evaluates everything. A failure here leaves the transaction
  // usable, and so does a later one if there is an `on_failure`.
  Cursor(const std::function<SPIPlanPtr()>& prepare, delta::Layout layout, const Options& options);
  Cursor(const std::function<SPIPlanPtr()>& prepare, delta::Layout layout)
      : Cursor(prepare, layout, Options{}) {}
  ~Cursor();
  [[nodiscard]] TupleDesc columns() const { return portal_->tupDesc; }
  void net(const Netter::Sink& sink);
  void net(DeltaSink& sink) {
    net([&](std::span<Netter::Version> versions) { sink.take(versions); });
  }
  // Gives the rows as they come, a batch at a time.
  void for_each_batch(const std::function<void(pg::RowStore&)>& visit);

  std::function<void(const pg::Error&)> on_failure;

 private:
  void guarded(const std::function<void()>& step) const;
  void fetch(bool all = false);

  Portal portal_ = nullptr;
  std::unique_ptr<pg::RowStore> fetched_;
  delta::Layout layout_;
};

// Gives the sink each row as an addition, straight from the executor.
void execute_into(SPIPlanPtr statement, DeltaSink& sink);

}  // namespace pg_trickle::refresh
