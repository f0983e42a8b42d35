// The relational IR. Every column of a query has its own number N and is called cN wherever it appears, so
// a scalar expression is the server's SQL text for it, and never needs rewriting.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

namespace pg_trickle::delta {

using ColumnId = int;
using ColumnSet = std::set<ColumnId>;
using ColumnList = std::vector<ColumnId>;

// The attribute number under which a source's rows tell their partition. No real column has it.
inline constexpr int kPartitionAttnum = 1601;

inline constexpr int kMaxOperators = 2000;

// A construct that has no delta rule. what() names it.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

enum class IndexMethod { None, Btree, HashedText, Hash };

struct Type {
  std::string name{};
  std::string collate{};
  std::string equals{};                                  // the operator that groups it, if any
  std::string less{}, at_most{}, at_least{}, greater{};  // those that sort it, if any
  std::string compare_as{};                              // a cast that `equals` needs
  std::string null{};                                    // a NULL of this type
  bool storable = true;
  bool exact = true;        // equal values have equal images
  bool fixed_width = true;  // and so fits an index entry
  IndexMethod index = IndexMethod::None;
  // Changes when its values come to hash differently: with a new hash function, or a composite's fields.
  uint32_t hash_version = 0;
  // The tables among those. A stored row of one stops most ALTER TABLE commands on it.
  std::set<uint32_t> tables{};
  // Types with the same, if they have one, can stand for each other in a comparison with a constant.
  std::string kinship{};
};

// A key that never falls as the column `of` rises, so that one value of the key is a range of that column.
struct Monotone {
  ColumnId of;
  // Bounds that hold the range, with {0} for the key's value.
  std::string lowest;
  std::string highest;
};

struct Column {
  Type type;
  // How CREATE INDEX on its source would name it: for a column of a source, or an immutable expression of one
  // row.
  std::string source_name{};
  int attnum = 0;
  bool not_null = false;  // of the source's present rows
  std::optional<Monotone> monotone{};
  // As `monotone->of`, but set too where that is a union's column and no source's.
  std::optional<ColumnId> rises_with{};
  bool costly = false;  // to compute, as to_tsvector() is
};

// Why there is no delta. Each kind has a cure of its own.
struct Reason {
  std::string words{};  // to follow "because of"
  enum Kind { Other, OpaqueFunction, MaterializedView, RowSecurity } kind = Other;

  [[nodiscard]] bool empty() const { return words.empty(); }
};

// The server's form of an expression. Only analyze/ can make one, or look into it.
class Tree {
 public:
  virtual ~Tree() = default;
  [[nodiscard]] virtual bool equals(const Tree& other) const = 0;
  // Whether `other` is sure to be true where this is.
  [[nodiscard]] virtual bool implies(const Tree& other) const = 0;
};

// The conjuncts of a condition on one row of a source, by their text as an index's WHERE would have it.
using Predicate = std::map<std::string, std::shared_ptr<const Tree>>;

struct Equality;

struct Expr {
  std::string sql;
  ColumnSet uses{};
  Reason unstable{};  // why it can change without a write
  // What an index could serve.
  std::optional<std::pair<ColumnId, ColumnId>> equates{};  // a = b
  ColumnSet sought{};                                      // a = anything of other columns
  std::optional<std::pair<ColumnId, ColumnId>> orders{};   // a < b or a <= b
  std::optional<ColumnId> pins{};                          // a = a constant
  std::optional<int64_t> at_most{};                        // what it allows its one column, a bigint, to be
  std::shared_ptr<const Equality> equality{};              // f(a) = g(b)
  Predicate on_source{};
  int mentions = 0;                    // of columns, with repeats
  std::shared_ptr<const Tree> tree{};  // of one that the query itself has

  bool operator==(const Expr& other) const {
    return tree && other.tree ? tree->equals(*other.tree) : sql == other.sql;
  }
};

struct Computed {
  ColumnId column;
  Expr value;
  bool operator==(const Computed&) const = default;
};

// Each side is a column, or has a number set aside for computing it as one.
struct Equality {
  std::array<Computed, 2> sides;
  Expr of_columns;  // the same condition, once both are
};

// Where rows are stored: a source table or an earlier stage.
struct Input {
  enum Kind { Source, Stage } kind;
  int index;
  auto operator<=>(const Input&) const = default;
};

// With `weight`, reads the input's delta instead of its rows.
struct Scan {
  Input input;
  ColumnList columns;
  std::optional<ColumnId> weight{};
};

// A stage's own table, as it is before its delta is applied. `columns` name the stage's columns, in order.
struct Stored {
  int stage;
  ColumnList columns;
  ColumnId ctid;
};

// A WITH query of the statement, or rows that an earlier one left. `columns` name its columns, in order.
struct Named {
  std::string name;
  ColumnList columns;
  // For the working table of a Recursive, which supplies this. What reads it is thereby correlated, and never
  // stored.
  std::optional<ColumnId> anchor{};
};

// Rows from a SELECT that the IR does not look into: VALUES, functions, or a part without a rule.
struct Generate {
  Expr select;
  ColumnList columns;
  std::string opaque{};                               // why it has no rule
  std::vector<std::pair<int, ColumnList>> sources{};  // what an opaque one reads
  bool clock = false;                                 // they depend on the time, and on nothing else
  bool one_row = false;
};

struct Filter {
  Expr condition;
};

// Adds columns; those of the input stay visible.
struct Map {
  std::vector<Computed> columns;
};

// A cross join. The right input may use the left's columns.
struct Join {};

// `marker` is a column of the right input that is never NULL.
struct LeftJoin {
  std::vector<Expr> on;
  ColumnId marker;
};

// Evaluates the second input, a subquery, for each row of the first.
struct Lookup {
  enum Kind {
    Semi,    // keeps the rows for which it has a row
    Anti,    // keeps the others
    Exists,  // the rest add `column`
    Scalar,
    Array,
    Any,  // true if a row passes tests[0], else NULL if one passes another test, else false
  } kind;
  ColumnId column = 0;
  ColumnId result = 0;  // Scalar, Array
  std::vector<Expr> tests{};
  bool counted = false;  // it is Linear in both inputs; see existence.hpp
};

// Adds `column`: how `operand` compares with a bound that is the same for all rows, such as a time or a
// scalar subquery. The second input is the one row of the bound.
struct BoundTest {
  ColumnId column;
  ColumnId operand;
  std::string compare;
  std::string at_least;
  std::string at_most;
  ColumnId bound;
  bool nullable = false;  // the bound
};

// UNION ALL. Hides its inputs' columns.
struct Union {
  ColumnList columns;
  std::vector<ColumnList> branches;

  // What those of `wanted` that are among `columns` are called in `branch`.
  [[nodiscard]] ColumnList in_branch(const ColumnList& branch, const ColumnList& wanted) const;
};

// The first input, then the second of the rows that the step before gave, which it reads as `working`, until
// there are none.
struct Recursive {
  Union rows;
  Named working;
  bool keeps_duplicates;
};

struct SortKey {
  ColumnId column;
  bool descending = false;
  bool nulls_first = descending;
  std::string by_operator{};  // for USING

  [[nodiscard]] std::string direction() const;
  [[nodiscard]] SortKey reversed() const { return {column, !descending, !nulls_first}; }
  auto operator<=>(const SortKey&) const = default;
};
using SortKeys = std::vector<SortKey>;

// What kind of number is added up.
enum class Number { SmallInteger, BigInteger, FixedNumeric, Numeric, Money, Interval, Float };

struct AggregateCall {
  // What the function computes, as far as that is known. Moments are the sums and statistics of floats.
  // A MomentsShare is the state that one is computed from, and a MomentsTotal the sum of such states.
  // Combined is any other that has a combine function, and a state that can be stored. It has a share and a
  // total too.
  enum Kind {
    Count,
    Sum,
    Average,
    Variance,
    Moments,
    MomentsShare,
    MomentsTotal,
    Combined,
    CombinedShare,
    CombinedTotal,
    Least,
    Greatest,
    All,
    Any,
    Percentile,
    Other
  };

  ColumnId column;
  Expr call;
  Kind kind = Other;
  ColumnList arguments{};  // NULL where the call's FILTER fails
  Number number = Number::SmallInteger;
  std::string function{};  // unqualified
  // With this set, `arguments` hold everything that `call` uses.
  bool distinct = false;
  bool over_distinct_rows = false;  // its input has been made so, in place of that
  // Of an Other call that is NULL for no rows: the column of its FILTER.
  std::optional<ColumnId> filter{};
  bool sees_order = false;  // its result can depend on the order of its rows
  // Of a Percentile.
  std::string fraction{};
  bool descending = false;
  // Of one that combines states: the aggregate with its arguments, the same with NULLs for them, and its
  // FILTER.
  Expr invocation{};
  Expr signature{};
  Expr condition{"true"};

  [[nodiscard]] bool is_extreme() const { return kind == Least || kind == Greatest; }
  [[nodiscard]] bool combines() const { return kind >= Combined && kind <= CombinedTotal; }
  [[nodiscard]] bool is_count() const { return kind == Count || function == "regr_count"; }
};

struct Aggregate {
  ColumnList keys;
  std::vector<AggregateCall> calls;
  ColumnList settled_by{};  // its input is put in their order; see choices.hpp
};

struct WindowCall {
  // Which rows a row's value depends on.
  enum Extent {
    Partition,
    Rows,   // `before` and `after` it, and their peers
    Range,  // within the offsets of it
    // All up to it, in a way that can be carried on from the value of an earlier row.
    RowNumber,
    Rank,
    DenseRank,
    Count,
    Sum,
    Least,
    Greatest,
  };

  ColumnId column;
  Expr call;  // up to OVER
  SortKeys order{};
  Expr frame{};
  bool tells_peers_apart = false;
  Extent extent = Partition;
  int64_t before = 0;
  int64_t after = 0;
  // At least as far as the frame reaches; empty for no further than the row's peers.
  std::string offset_before{};
  std::string offset_after{};
  std::optional<ColumnId> argument{};  // Count, Sum
  Number number = Number::SmallInteger;

  [[nodiscard]] bool is_running() const { return extent >= RowNumber; }
};

// Window functions that share the partition `keys`.
struct Window {
  ColumnList keys;
  std::vector<WindowCall> calls;
  // Where a call tells peers apart, they are put in the order of these columns' hash.
  ColumnList tie_breakers{};
  ColumnList settled_by{};
};

// The first rows of each group.
struct Top {
  // Counted as row_number(), rank() or dense_rank() does.
  enum Counting { Rows, WithTies, Values };
  int64_t count;
  Counting counting = Rows;
  // Set where neither DISTINCT ON nor a LIMIT clause says it: the column that it adds for the rank.
  std::optional<ColumnId> rank{};
};

// ORDER BY, with DISTINCT ON `keys`, a `limit` clause or a rank. `top` is what any of them comes to, if it is
// constant.
struct Order {
  SortKeys sort;
  ColumnList keys{};
  Expr limit{};
  std::optional<Top> top{};
  bool with_ties = false;  // the `limit` says so
  ColumnList settled_by{};
};

// Marks an input that is used in several places, so that it is evaluated once.
struct Shared {};

using Operator = std::variant<Scan, Stored, Named, Generate, Filter, Map, Join, LeftJoin, Lookup, BoundTest,
                              Union, Recursive, Aggregate, Window, Order, Shared>;

enum class Shape {
  Linear,    // its delta follows from weights alone
  Reaching,  // some rows must be rederived: those that reach a changed row
  Blocking,  // whole groups must be rederived
};

struct Node;
using Rel = std::shared_ptr<const Node>;

struct Node {
  Operator op;
  std::vector<Rel> inputs;
  ColumnSet columns{};  // visible above it
  ColumnSet free{};     // used here, supplied by an enclosing query or a join's left side
  Shape shape = Shape::Linear;
  int size = 1;

  template <class Op>
  [[nodiscard]] const Op* as() const {
    return std::get_if<Op>(&op);
  }
  template <class... Ops>
  [[nodiscard]] bool is() const {
    return (std::holds_alternative<Ops>(op) || ...);
  }
};

template <class... Cases>
struct Match : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Match(Cases...) -> Match<Cases...>;

Rel make(Operator op, std::vector<Rel> inputs = {});
// The node with another input in that place.
Rel with_input(const Node& node, size_t place, Rel input);
Rel filter(Rel input, const std::vector<Expr>& conditions);
// UNION ALL of parts that all have those columns.
Rel united(const ColumnList& columns, const std::vector<Rel>& parts);
// For use in several places. Correlated rows cannot be stored, so they are repeated.
Rel share(const Rel& rows);
// Like make(), but lifts correlated filters above a Map, Join or Lookup, so that what is below stays
// uncorrelated and can have a delta of its own.
Rel make_below_correlation(Operator op, std::vector<Rel> inputs);

std::string name(ColumnId column);
Expr reference(ColumnId column);
// The operator's expressions, and all the columns it uses.
std::vector<const Expr*> expressions(const Operator& op);
ColumnSet uses(const Operator& op);
// The tree with `change` applied to each node after its inputs. What is Shared is changed once, and stays
// shared.
Rel transform(const Rel& rel, const std::function<Rel(const Rel&)>& change);
// Like transform(), but `change` also gets the left inputs whose rows the node can refer to, innermost last,
// and may give those more columns.
using Binders = std::vector<Rel*>;
Rel transform_with_binders(const Rel& root, const std::function<Rel(const Rel&, const Binders&)>& change);
// The tree with `to` wherever it has the node `from`.
Rel replace(const Rel& rel, const Node* from, const Rel& to);
// The same rows, with the columns `from` called `to` and no others.
Rel rename(const Rel& rel, const ColumnList& from, const ColumnList& to);
ColumnList columns_of(const SortKeys& order);
// The keys of a Blocking operator.
const ColumnList& group_keys(const Node& node);
// Every node of the tree, parents first, down to what is Shared.
std::vector<const Node*> nodes(const Rel& rel);
// The scan that `rel` only filters and extends, if that is all it does.
const Scan* scan_under(const Rel& rel);
// The number of the source that it scans, if it is a source's.
std::optional<int> source_under(const Rel& rel);
// Whether nothing in the tree can change without a write.
bool is_stable(const Rel& rel);
// Whether it is an aggregate, a window or a limit. An ORDER BY alone has no groups, and changes no row.
bool makes_groups(const Node& node);
// Whether a join's right side is looked up whole for each left row, rather than being a factor of the join.
bool looks_up_right(const Node& node);

// Whether the node is an outer join or a subquery, whose right side decides what becomes of each left row.
bool depends_on_right(const Node& node);

ColumnSet operator|(ColumnSet left, const ColumnSet& right);
ColumnSet operator&(const ColumnSet& left, const ColumnSet& right);
ColumnSet operator-(const ColumnSet& left, const ColumnSet& right);
template <class T>
std::vector<T> operator+(std::vector<T> left, const std::vector<T>& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}
inline ColumnSet set_of(const ColumnList& list) { return {list.begin(), list.end()}; }
inline ColumnList list_of(const ColumnSet& set) { return {set.begin(), set.end()}; }

struct IndexKey {
  std::string column;  // as Column::source_name
  bool descending = false;
  bool nulls_first = false;
  bool operator==(const IndexKey&) const = default;
};

struct SourceIndex {
  std::vector<IndexKey> keys;
  bool ordered = true;
  Predicate where{};
  bool unique = false;
  std::string name{};
};

// Of a source that is partitioned by ranges or lists.
struct Partitioning {
  int range_attnum;  // that the ranges are of, or 0
  // Set if its rows may be asked for their partition.
  std::optional<Type> partition;
  Type count;
  Type number;
  Type bytes;
};

struct Source {
  std::string table;                            // as written in FROM
  Reason uncaptured{};                          // why its changes cannot be seen
  std::vector<std::vector<int>> unique_keys{};  // attribute numbers
  // These decide the SQL of a delta, but never what is stored, so that a new index causes no rebuild.
  std::vector<SourceIndex> indexes{};
  std::optional<Partitioning> partitioning{};
};

struct Query {
  std::vector<Column> columns;
  std::vector<Source> sources;
  Rel root;
  ColumnList outputs;  // all different

  ColumnId add_column(Column column) {
    columns.push_back(std::move(column));
    return static_cast<ColumnId>(columns.size()) - 1;
  }
  // New columns of the same types.
  ColumnList add_copies(const ColumnList& originals) {
    ColumnList copies;
    for (const ColumnId original : originals) copies.push_back(add_column({type(original)}));
    return copies;
  }
  [[nodiscard]] const Type& type(ColumnId column) const { return columns.at(column).type; }
  // Only then do their equal values sort and hash alike.
  [[nodiscard]] bool are_alike(ColumnId a, ColumnId b) const {
    return type(a).name == type(b).name && type(a).collate == type(b).collate;
  }
};

// Adds `columns` to `rows`, as NULLs.
Rel padded(const Query& query, const Rel& rows, const ColumnSet& columns);
// `left` without a match in `right`, padded with NULLs.
Rel unmatched(const Query& query, const Rel& left, const Rel& right, const std::vector<Expr>& on);

}  // namespace pg_trickle::delta
