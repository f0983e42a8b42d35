// A query split into stages. Each is stored; the last is the stream table.
#pragma once

#include <map>

#include "pg_trickle/delta/layout.hpp"
#include "pg_trickle/delta/rule.hpp"
#include "pg_trickle/delta/sql.hpp"

namespace pg_trickle::delta {

// An index of a stage, besides its row index.
struct Index {
  IndexMethod method = IndexMethod::Btree;
  ColumnList hashed{};  // the keys whose hash comes first, if any
  SortKeys columns{};
  std::optional<ColumnId> where_null{};  // it has only the rows in which this is NULL
  auto operator<=>(const Index&) const = default;
};

// How deltas look a source's rows up.
struct SourceLookup {
  int source;
  ColumnList equal;
  SortKeys order{};
  ColumnList pinned{};  // to a constant; they make an ordered lookup shorter
  bool any_null_order = false;
  Predicate where{};           // holds for the rows that an ordered lookup wants
  bool is_range = false;       // the order only narrows it, and no rule depends on an index for it
  std::set<Input> made_for{};  // the inputs whose changes make it; none for all
  Predicate kept{};            // holds for the rows that a join keeps of those it looks up
  auto operator<=>(const SourceLookup&) const = default;
};

struct Stage {
  Rel body;
  Rule rule{};
  ColumnList columns{};
  std::string table{};
  std::vector<std::string> column_names{};
  Reason why{};         // it has no delta, if so
  bool always = false;  // can change without a captured write
  std::set<Input> inputs{};

  std::optional<ColumnList> unique_key{};
  std::optional<ColumnList> choice_key{};  // by which its rows are taken back; see choices.hpp
  bool only_by_key = false;                // it stores nothing else to tell which rows a change reaches
  Locator identity{};
  Locator row_index{};
  std::set<Index> indexes{};
  // More, on values that updates change. They serve lookups that a refresh makes only once or twice, so scans
  // can stand in for them.
  std::set<Index> optional_indexes{};

  [[nodiscard]] size_t position(ColumnId column) const;
  [[nodiscard]] bool is_recomputed() const { return rule.traits().recomputes; }
  [[nodiscard]] Layout layout() const { return {static_cast<int>(columns.size())}; }
};

struct Plan {
  Query query;
  std::vector<Stage> stages;
  std::map<int, std::set<int>> captured{};  // attribute numbers, by source
  std::set<SourceLookup> source_lookups{};
  Rel as_written{};  // the query's tree before the rewrites
};

// `output_names` are quoted. The caller then fills in each stage's `table`. Throws Unsupported.
Plan plan(Query query, const std::vector<std::string>& output_names);

const std::string& stored_name(const Stage& stage, ColumnId column);

}  // namespace pg_trickle::delta
