// Query to IR. One source file per part of a SELECT; a new construct goes in the one for its clause, and
// anything that throws delta::Unsupported is recomputed.
#pragma once

#include "pg_trickle/analyze/analyze.hpp"
#include "pg_trickle/analyze/scalar.hpp"

namespace pg_trickle::analyze {

using delta::ColumnId;
using delta::ColumnList;
using delta::Rel;
using delta::Unsupported;

// In the place of a dropped column.
inline constexpr ColumnId kNoColumn = -1;
inline constexpr int kMaxQueryDepth = 64;
inline constexpr int kMaxGroupingSets = 64;

struct OrderedBy {
  ColumnId column;
  SortGroupClause* clause;
};

struct Table {
  Rel rows;
  ColumnList columns;
  // Its ORDER BY, which a query above may rely on.
  std::vector<OrderedBy> order{};
};

// One query being translated.
struct Level {
  Query* query;
  Level* parent;
  int depth;
  // By range table index. The first stands for the whole row: an anonymous record itself, and for any other a
  // marker that is NULL where the row is. Stages then store its fields, and not a value of its type.
  std::map<int, ColumnList> columns{};
  std::set<int> whole_rows{};
  std::vector<std::pair<Node*, ColumnId>> computed{};  // grouping keys, aggregates and the like
  std::map<int, ColumnId> targets{};                   // by resno
  std::map<std::string, Table> shared_ctes{};
  std::map<std::string, Table> working_tables{};  // of the recursive ones
  std::vector<OrderedBy> input_order{};
  bool clock_in_place = false;
};

// A column as an expression over one row of a source.
struct SourceColumn {
  Oid relid;
  ColumnId scan;  // the first column of the scan, which tells two scans of one table apart
  Node* tree;
};

// How a btree family knows the operator, if one does.
std::optional<FormData_pg_amop> btree_membership(Oid op);
// This level's nodes with the given tag, without repeats.
std::vector<Node*> find_all(Node* tree, NodeTag tag);

// The attribute numbers that `query` reads from a table, with virtual columns expanded.
std::set<int> columns_read(Query* query, RangeTblEntry* entry);
void for_each_table(Query* query, const std::function<void(Query* reader, RangeTblEntry*)>& visit);
std::vector<TypeId> column_types(const SetOperationStmt& operation);
// Whether it uses a column or a working table of a query around it.
bool refers_outside(Query* query);
// SELECT * FROM entry
Query* select_all_from(RangeTblEntry* entry);

class Translator {
 public:
  explicit Translator(Analysis& analysis);

  delta::Query translate(Query* query);
  // The query as one opaque operator that runs `sql`. If there is a reason why they are `hidden`, none of its
  // sources is captured.
  delta::Query translate_whole(Query* query, const std::string& sql, const std::string& why,
                               const delta::Reason& hidden);

 private:
  // select.cpp
  Table subquery(Query* query, Level* parent);
  Table subquery_alone(Query* query, Level* parent);
  Table select(Level& level);
  void filter(Level& level, Node* condition, Rel& rows);
  void expand_sets(Level& level, Node* tree, Rel& rows);
  ColumnId target(Level& level, TargetEntry* entry, Rel& rows);
  std::vector<OrderedBy> clause_columns(Level& level, List* clauses, Rel& rows);
  void order_and_limit(Level& level, Table& table);
  delta::Query finish(Table table);
  static std::vector<delta::SortKey> sort_keys(const std::vector<OrderedBy>& order,
                                               const std::vector<TypeId>& types);

  // from.cpp
  Rel from(Level& level, Node* item);
  Rel join(Level& level, JoinExpr* join);
  Rel outer_join(Level& level, const Rel& left, const Rel& right, Node* condition, bool full);
  Table range_table_entry(Level& level, RangeTblEntry* entry);
  Table cte(Level& level, RangeTblEntry* entry);
  // The same rows under new names, for one of their readers.
  Table renamed(const Table& shared);
  Table recursive_cte(const CommonTableExpr& definition, Level& owner);
  Table generated(Level& level, RangeTblEntry* entry);
  void bind(Level& level, int index, const ColumnList& columns, Rel& rows);

  // sources.cpp
  Table table(RangeTblEntry* entry);
  int source(RangeTblEntry* entry);
  Table opaque(Query* query, Level* parent, const std::string& why);
  Table opaque_rows(Query* query, const std::string& sql, const std::string& why,
                    const delta::Reason& hidden);

  // grouping.cpp
  void group(Level& level, Rel& rows);
  void separate_keys(Level& level, Rel& rows);
  void add_dependent_columns(Level& level, Node* outputs, delta::Aggregate& aggregate);
  Rel grouping_sets(Level& level, Node* outputs, const delta::Aggregate& all, const Rel& rows);
  static delta::AggregateCall any_value(ColumnId column, ColumnId of, const std::string& filter);

  // aggregates.cpp
  delta::AggregateCall aggregate_call(Level& level, Aggref* call, Rel& rows);
  void other_call(Level& level, Aggref* call, delta::AggregateCall& result, Rel& rows);
  void describe_combined(const Aggref& resolved, delta::AggregateCall& result);
  bool distinct_call(Level& level, Aggref* call, delta::AggregateCall& result, Rel& rows);
  // `value`, or true for none, where `filter` holds; elsewhere NULL.
  ColumnId kept_argument(Level& level, Node* value, ::Expr* filter, Rel& rows);
  [[nodiscard]] std::optional<delta::Number> number_of(ColumnId column) const;

  // set_operations.cpp
  Table set_operation(Level& level, Node* operation);
  Table coerced(Level& level, Node* operand, SetOperationStmt* operation);
  Table count_sides(SetOperationStmt* operation, Table left, Table right);

  // windows.cpp
  void windows(Level& level, Rel& rows);
  delta::WindowCall window_call(Level& level, WindowFunc* call, WindowClause* window, Rel& rows);
  void find_running_extent(Level& level, WindowFunc* call, delta::WindowCall& result, Rel& rows);

  // sublinks.cpp
  ColumnId sublink(Level& level, SubLink* link, Rel& rows);
  bool filter_by_sublink(Level& level, Node* condition, Rel& rows);
  Node* bound_test(SubLink* link, const Table& candidates);

  // clock.cpp
  std::optional<ColumnId> compare_with_bound(Level& level, OpExpr* comparison, Rel& rows);
  std::optional<ColumnId> clock_column(Node* tree, Rel& rows);
  Table clock(Node* tree);

  // conditions.cpp
  void describe_condition(Node* resolved, delta::Expr& result);
  void describe_equality(OpExpr* comparison, delta::Expr& result);

  // source_columns.cpp
  [[nodiscard]] std::optional<SourceColumn> over_source(Node* resolved) const;
  [[nodiscard]] delta::Predicate as_index_predicate(Node* resolved) const;
  [[nodiscard]] delta::Predicate predicate(Oid relid, Node* condition) const;
  // The valid btree and hash indexes.
  [[nodiscard]] std::vector<delta::SourceIndex> source_indexes(Relation table) const;
  void describe_computed(ColumnId column, Node* resolved);
  std::optional<delta::Monotone> monotone(Node* resolved);

  // expressions.cpp. These add to `rows` whatever the expression needs, such as its subqueries.
  delta::Expr expression(Level& level, Node* tree, Rel& rows);
  ColumnId column(Level& level, Node* tree, Rel& rows);
  ColumnId compute(const TypeId& type, delta::Expr value, Rel& rows);
  // Whether every value of a resolved numeric expression has the same scale.
  [[nodiscard]] bool has_fixed_scale(Node* resolved) const;
  Node* resolve(Level& level, Node* tree, Rel& rows);
  static const ColumnList& columns_of(const Level& level, const Var& var);
  [[nodiscard]] bool is_made_of_fields(const Level& level, const Var& var) const;
  Node* row_of_fields(Oid type, const ColumnList& columns);
  ColumnId new_column(const TypeId& type);
  // A node that stands for an IR column, and the reverse.
  Node* placeholder(ColumnId column);
  static std::optional<ColumnId> placeholder_column(Node* tree);
  delta::Expr deparse(Node* resolved);
  // A copy that outlasts the transaction.
  [[nodiscard]] std::shared_ptr<const delta::Tree> kept(Node* tree) const;
  // For the places where SQL allows no column.
  delta::Expr with_clock_in_place(Level& level, Node* tree, Rel& rows);
  ColumnId new_computed_column(Node* resolved);
  static Rel one_row();

  Analysis& analysis_;
  std::shared_ptr<MemoryContextData> trees_;
  delta::Query query_;
  std::vector<TypeId> types_;  // by column
  std::map<TypeId, delta::Type> described_;
  std::map<ColumnId, SourceColumn> source_columns_;
  std::vector<std::pair<delta::Expr, Table>> clocks_;
  std::vector<std::pair<Query*, Table>> repeated_;  // subqueries; each has rows once it is translated
  int subqueries_ = 0;
};

}  // namespace pg_trickle::analyze
