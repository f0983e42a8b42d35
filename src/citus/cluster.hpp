// What Citus's catalogs say of tables and shards.
#pragma once

#include "pg_trickle/pg/spi.hpp"

namespace pg_trickle::citus {

bool is_loaded();
// In this database.
bool is_installed();
bool is_coordinator();
// Runs a query on what has been committed by now, and what this transaction has done.
pg::TextRows ask_catalogs(const std::string& sql);

// For DDL on a distributed stream table. It reaches the shards, and those of one node take their turns: they
// share the captures of reference tables, and would wait for one another's locks.
class OnAllNodes {
 public:
  OnAllNodes();

 private:
  pg::LocalSettings settings_;
};

struct Distribution {
  enum Kind { Hash, Reference, Other } kind;
  int colocation;
  AttrNumber column;
};
std::optional<Distribution> distribution_of(Oid table);

struct Shard {
  int64 id;
  // Its range of hashes.
  int64 lowest;
  int64 highest;
  // The shards that belong beside it, one for each table that a query names.
  std::vector<int64> beside;

  // As numbers with spaces between them.
  [[nodiscard]] std::string text() const;
  static Shard from_text(const std::string& text);
};
std::vector<Shard> shards_of(Oid table, const std::vector<Oid>& sources);
// Nothing if this node has not heard of it.
std::optional<Shard> find_shard(int64 id, const std::vector<Oid>& sources);
bool is_shard(Oid relation);
bool is_placed_here(int64 shard);
// Without its schema.
std::string name_of_shard(Oid table, int64 shard);
// For the type of a distribution column.
bool can_find_value_in_shard(Oid type);
// As text. If the shard's range of hashes is too narrow to find one in, it is any value of the type.
std::string value_in_shard(const Shard& shard, Oid type, int32 typmod);

}  // namespace pg_trickle::citus
