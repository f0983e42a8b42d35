// A stream table that is built beside another, to take its place. No other transaction ever sees it.
#pragma once

#include "pg_trickle/api/ddl/columns.hpp"
#include "pg_trickle/catalog/definition.hpp"

namespace pg_trickle::api {

class Successor {
 public:
  // Makes a table as `old` would be with these columns. It has the old rows if it is to `keep_rows`, and no
  // definition yet. Nothing if an index or constraint suits only the table itself.
  static std::optional<Successor> of(const catalog::Definition& old, const std::vector<OutputColumn>& columns,
                                     bool keep_rows);

  [[nodiscard]] Oid table() const { return table_; }
  // Runs `step`, whose errors then speak of the old table, and readies the rows for take_over().
  void fill(const std::function<void()>& step) const;
  // What take_over() drops or replaces. The caller must lock it all exclusively.
  [[nodiscard]] std::vector<Oid> outgoing() const;
  // The old table gets the columns, definition, state, stages and rows of this one, which goes. It reads no
  // row. Returns the definition.
  [[nodiscard]] catalog::Definition take_over() const;

 private:
  Successor(catalog::Definition old, bool keep_rows) : old_(std::move(old)), keep_rows_(keep_rows) {}
  void create();
  void naming_old_table(const std::function<void()>& step) const;

  catalog::Definition old_;
  bool keep_rows_;
  std::string schema_;
  Oid table_ = InvalidOid;
};

}  // namespace pg_trickle::api
