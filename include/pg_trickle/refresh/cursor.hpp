// The rows of a stage's SQL, on the active snapshot. It needs an SPI connection.
#pragma once

#include "pg_trickle/refresh/netter.hpp"

namespace pg_trickle::refresh {

class Cursor : pg::Scope {
 public:
  // Fetches the first rows, for which sorted SQL evaluates everything. A failure here leaves the transaction
  // usable.
  Cursor(const std::function<SPIPlanPtr()>& prepare, delta::Layout layout);
  ~Cursor();
  [[nodiscard]] delta::Layout layout() const { return layout_; }
  void net(const Netter::Sink& sink);
  // Gives the rows as they come, a batch at a time.
  void for_each_batch(const std::function<void(pg::RowStore&)>& visit);

 private:
  void fetch();

  Portal portal_ = nullptr;
  std::unique_ptr<pg::RowStore> fetched_;
  delta::Layout layout_;
};

}  // namespace pg_trickle::refresh
