// On what terms a stream table may stand in for its query, whoever runs that.
#pragma once

#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/matching/obstacle.hpp"

namespace pg_trickle::matching {

struct Permit {
  Obstacle obstacle{};                 // if it may not at all
  catalog::PinnedSettings settings{};  // those that matter to its query
  std::set<Oid> functions{};           // that its query calls, at any depth
  bool can_fail = true;                // whether some rows might make its query raise an error

  // Also if the statement could change a setting that matters, once it has begun.
  [[nodiscard]] Obstacle obstacle_to(Query* statement) const;
  // For the current role, under the current settings.
  [[nodiscard]] Obstacle obstacle_now() const;
};

// It is cached, and neither waits for a lock nor fails because of the table.
std::shared_ptr<const Permit> permit_of(Oid table);
Obstacle unless_executable(Oid function);

}  // namespace pg_trickle::matching
