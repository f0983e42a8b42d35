// Hashes of a statement, by which the screen knows it again. Two statements that differ may have the same.
#pragma once

#include <span>

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::matching {

// pg::walk() is too slow for what every statement goes through.
template <class State>
pg::compat::Walker as_walker(bool (*walker)(Node*, State*)) {
  return reinterpret_cast<pg::compat::Walker>(reinterpret_cast<void (*)()>(walker));
}

uint32 hash_of_constant(const Const& value);

class Fingerprint {
 public:
  explicit Fingerprint(Query* statement);

  // Many drivers send literals, so this leaves out the constants' values.
  [[nodiscard]] uint64 of_shape() const { return shape_; }
  // A constant whose hash is not among `notable`, which are in order, counts only for which others it equals.
  [[nodiscard]] uint64 telling_apart(std::span<const uint32> notable) const;
  [[nodiscard]] uint64 of_all() const;

 private:
  static bool add(Node* node, Fingerprint* print);
  void add_list(const List* list);
  void add_query(const Query& query);

  uint64 shape_ = 0;
  List* constants_ = NIL;
};

}  // namespace pg_trickle::matching
