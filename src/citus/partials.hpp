// Splits a query that aggregates across shards into what each shard keeps, and a query that combines those.
#pragma once

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::citus {

// The first column of the partial aggregates, which they are distributed by.
inline constexpr const char* kShardKey = "shard_key";

class Partials {
 public:
  explicit Partials(Query* query);

  // The queries below need this.
  [[nodiscard]] bool exist() const { return is_aggregate_ && obstacle_.empty(); }
  // Why the aggregates of the query's top level cannot be split. Empty if they can, or there are none.
  [[nodiscard]] const std::string& obstacle() const { return obstacle_; }
  // The rows that are aggregated, without their columns.
  [[nodiscard]] Query* rows_query() const;
  // Its first column has the type of that column of `anchor`.
  [[nodiscard]] Query* partial_query(Oid anchor, AttrNumber column) const;
  [[nodiscard]] Query* combining_query(Oid partial_table) const;

 private:
  bool add(Node* node);
  void add_aggregate(Aggref* call);
  std::string column_for(Aggref* part);
  [[nodiscard]] Query* without_top() const;

  Query* query_;
  bool is_aggregate_;
  std::string obstacle_;
  std::vector<TargetEntry*> groups_;
  std::vector<Aggref*> parts_;
  // Each of the query's calls, and SQL that gives its value from the parts.
  std::vector<std::pair<Aggref*, std::string>> combinations_;
};

}  // namespace pg_trickle::citus
