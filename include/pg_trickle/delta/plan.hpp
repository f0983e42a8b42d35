// A query split into stages. Each is stored; the last is the stream table.
#pragma once

#include <map>

#include "pg_trickle/delta/ir.hpp"

namespace pg_trickle::delta {

enum class Rule {
  Weights,     // linear
  Reach,       // linear, except for the rows that reach a changed row
  Accumulate,  // aggregates kept by adding to stored state
  Rederive,    // affected groups are evaluated again
  Clock,       // the bound of a sliding window
  Recompute,
};

// One stored column of an Accumulate stage. The SQL sees the stored value as cN_old, `added` as cN_added and
// `removed` as cN_removed.
struct Accumulator {
  ColumnId column;
  std::string whole;  // over all of a group's rows
  std::string added;  // over a group's weighted changes
  std::string merged;
  std::string removed{};
  std::string doubt{};  // true when `merged` cannot be trusted
};

// What brings the versions of one row together, and finds the row in an index.
struct Locator {
  enum Kind { Columns, KeyHash, RowHash } kind = RowHash;
  ColumnList columns;
};

struct Stage {
  Rel body;
  Rule rule = Rule::Weights;
  ColumnList columns{};
  std::string table{};
  std::vector<std::string> column_names{};
  std::string why{};    // for Recompute
  bool always = false;  // can change without a captured write
  std::set<Input> inputs{};
  std::vector<Accumulator> accumulators{};  // the first counts the group's rows
  std::optional<ColumnList> unique_key{};
  Locator identity{};
  Locator row_index{};
  std::set<std::string> indexes{};  // more indexes, as the text after CREATE INDEX ON table
};

struct Plan {
  Query query;
  std::vector<Stage> stages;
  std::map<int, std::set<int>> captured{};                // attribute numbers, by source
  std::set<std::pair<int, ColumnList>> source_lookups{};  // columns by which deltas look a source up
};

// `output_names` are quoted. The caller then fills in each stage's `table`. Throws Unsupported.
Plan plan(Query query, const std::vector<std::string>& output_names);

// The steps of plan().
std::vector<Stage> split(const Query& query);
Rel prune(const Rel& rel, const ColumnSet& needed);
std::vector<Accumulator> accumulators(Query& query, const Aggregate& aggregate);
void choose_locators(Plan& plan);
void choose_indexes(Plan& plan);

// The keys by which a Blocking operator's rows can be rederived.
const ColumnList& group_keys(const Node& node);
// The stage that such an operator reads its rows from, if it stores those keys. It is searched by their hash.
std::optional<int> stage_holding_keys(const Node& node);
const std::string& stored_name(const Stage& stage, ColumnId column);

}  // namespace pg_trickle::delta
