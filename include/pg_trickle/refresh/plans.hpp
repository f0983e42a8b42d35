// How one stream table's statements are run: as its owner, from plans that the process keeps.
//
// A stage has a statement for each set of changed inputs, so a join of seven tables has 127, and the plan of
// one can take megabytes. Few of those sets come up twice. So a large plan is kept only while it recurs.
#pragma once

#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/pg/session.hpp"

namespace pg_trickle::refresh {

// Acts as the table's owner on a connection of their own, under its pinned settings and the planner settings
// that suit deltas.
class AsOwner {
 public:
  explicit AsOwner(const catalog::Definition& definition);

 private:
  pg::SessionOf session_;
  pg::RunAs owner_;
  pg::LocalSettings settings_;
};

// Preparing needs an SPI connection, and the owner's role.
class Plans {
 public:
  explicit Plans(Oid query_view) : query_view_(query_view) {}

  [[nodiscard]] SPIPlanPtr once(const std::string& sql, int options = CURSOR_OPT_NO_SCROLL) const;
  // The plan for `key`, made from `sql` if there is none. It lasts at least until the next sweep.
  SPIPlanPtr saved(const std::string& key, const std::function<std::string()>& sql);
  // The least power of 8 that exceeds `size`, unless the one last given for that name is nearly right. A size
  // that wavers around a power then needs one plan, and three such sizes do not need eight.
  int magnitude(const std::string& name, int64 size);
  // Between refreshes or reads, while none of the plans is running.
  void sweep();
  [[nodiscard]] int64 bytes() const;

 private:
  struct Saved {
    std::unique_ptr<_SPI_plan, int (*)(SPIPlanPtr)> plan{nullptr, SPI_freeplan};
    int64 used_in = -1;   // a round
    bool recurs = false;  // it was used in an earlier round too
  };

  Oid query_view_;
  std::map<std::string, Saved> saved_;
  std::map<std::string, int> magnitudes_;
  int64 round_ = 0;  // how many sweeps have followed a use
  bool used_ = false;
};

}  // namespace pg_trickle::refresh
