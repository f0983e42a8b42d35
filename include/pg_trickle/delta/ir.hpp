// The relational IR. Every column of a query has its own number N and is called cN wherever it appears, so
// a scalar expression is just the server's SQL text for it, and never needs rewriting.
#pragma once

#include <cstdint>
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

inline constexpr int kMaxOperators = 2000;

// A construct that has no delta rule. what() names it.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

enum class IndexMethod { None, Btree, HashedText, Hash };

struct Type {
  std::string name{};
  std::string collate{};
  std::string equals{};      // the operator that groups it, if any
  std::string compare_as{};  // a cast that `equals` needs
  std::string null{};        // a NULL of this type
  bool storable = true;
  bool exact = true;        // equal values have equal images
  bool fixed_width = true;  // and so fits an index entry
  IndexMethod index = IndexMethod::None;
  // Changes when its values come to hash differently: with a new hash function, or a composite's fields.
  uint32_t hash_version = 0;
  // The tables among those. A stored row of one stops most ALTER TABLE commands on it.
  std::set<uint32_t> tables{};
};

struct Column {
  Type type;
  std::string source_name{};  // quoted; for a column of a source
  int attnum = 0;
};

struct Expr {
  std::string sql;
  ColumnSet uses{};
  std::string unstable{};                                  // why it can change without a write
  std::optional<std::pair<ColumnId, ColumnId>> equates{};  // for "a = b"
  ColumnSet sought{};  // those that it compares with other columns in a way that an index could serve
};

struct Computed {
  ColumnId column;
  Expr value;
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

// A WITH query of the statement. `columns` name its columns, in order.
struct Named {
  std::string name;
  ColumnList columns;
};

// Rows from a SELECT that the IR does not look into: VALUES, functions, or a part without a rule.
struct Generate {
  Expr select;
  ColumnList columns;
  std::string opaque{};                               // why it has no rule
  std::vector<std::pair<int, ColumnList>> sources{};  // what an opaque one reads
  bool clock = false;                                 // they depend on the time, and on nothing else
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
};

// Adds `column`: how `operand` compares with a bound that moves with the clock. The second input is the
// bound.
struct ClockTest {
  ColumnId column;
  Expr operand;
  std::string compare;
  std::string at_least;
  std::string at_most;
  ColumnId bound;
};

// UNION ALL. Hides its inputs' columns.
struct Union {
  ColumnList columns;
  std::vector<ColumnList> branches;

  // What those of `wanted` that are among `columns` are called in `branch`.
  [[nodiscard]] ColumnList in_branch(const ColumnList& branch, const ColumnList& wanted) const;
};

struct AggregateCall {
  enum Kind { Count, Sum, Average, Least, Greatest, Other };
  enum Number { SmallInteger, BigInteger, FixedNumeric, Numeric, Money };
  ColumnId column;
  Expr call;
  Kind kind = Other;
  std::optional<ColumnId> argument{};  // NULL where the call's FILTER fails
  Number number = SmallInteger;
  std::string function{};  // Least, Greatest

  [[nodiscard]] bool is_extreme() const { return kind == Least || kind == Greatest; }
};

struct Aggregate {
  ColumnList keys;
  std::vector<AggregateCall> calls;
};

// Window functions that share the partition `keys`.
struct Window {
  ColumnList keys;
  std::vector<Computed> calls;
};

struct SortKey {
  ColumnId column;
  std::string direction;
};

// ORDER BY, with DISTINCT ON `keys` or a `limit` clause.
struct Order {
  std::vector<SortKey> sort;
  ColumnList keys{};
  Expr limit{};
};

// Marks an input that is used in several places, so that it is evaluated once.
struct Shared {};

using Operator = std::variant<Scan, Stored, Named, Generate, Filter, Map, Join, LeftJoin, Lookup, ClockTest,
                              Union, Aggregate, Window, Order, Shared>;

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
};

template <class... Cases>
struct Match : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Match(Cases...) -> Match<Cases...>;

Rel make(Operator op, std::vector<Rel> inputs = {});
Rel filter(Rel input, const std::vector<Expr>& conditions);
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
// The keys of an Aggregate, a Window or an Order.
const ColumnList& group_keys(const Node& node);
// Every node of the tree, parents first.
std::vector<const Node*> nodes(const Rel& rel);
// The scan that `rel` only filters and extends, if that is all it does.
const Scan* scan_under(const Rel& rel);
// That scan, if `column` is one of its own, so that an index could give the rows in that column's order.
const Scan* scan_holding(const Rel& rel, std::optional<ColumnId> column);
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

struct Source {
  std::string table;                            // as written in FROM
  std::string uncaptured{};                     // why its changes cannot be seen
  std::vector<std::vector<int>> unique_keys{};  // attribute numbers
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
  [[nodiscard]] const Type& type(ColumnId column) const { return columns.at(column).type; }
};

// `left` without a match in `right`, padded with NULLs.
Rel unmatched(const Query& query, const Rel& left, const Rel& right, const std::vector<Expr>& on);

}  // namespace pg_trickle::delta
