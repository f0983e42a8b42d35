// Values that a query takes from outside its tables, and the conditions that compare columns with them.
#pragma once

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::lifting {

// The queries at and below `root`, parents first.
std::vector<Query*> queries_in(Node* root);
// The entries that a FROM clause, or a part of one, names, from left to right.
std::vector<int> entries_in(Node* item);
// Where the level keeps its WHERE and each ON.
std::vector<Node**> qualifications_of(Query* level);

// Whether the expression is the same for every row.
bool is_value(Node* expression);
// The first parameter, user's name, setting or stable function without columns; null if there is none.
Node* outside_value_in(Node* tree);
// Whether another level could evaluate it, given its columns and aggregates.
bool is_portable(Node* expression);
// Whether a comparison of `key` treats alike all the values that grouping takes for one.
bool respects_groups(Oid comparison, Oid collation, Node* key);
// Whether equal values of the expression cannot be told apart at all.
bool has_one_spelling(Node* expression);
Node* without_relabeling(Node* expression);
// Whether it is computed from columns of its own level, and from nothing outside.
bool could_be_key(Node* operand);
// For the default equality and order of the expression's type.
SortGroupClause* grouping_for(Node* expression, Index reference);

// operand = value
struct Equality {
  OpExpr* test;
  Node* operand;
  Node* key;  // the operand, without a cast that does nothing
  Node* value;
  Oid operand_type;  // as the operator declares it
};
std::optional<Equality> as_equality(Node* condition);
// tied.operand = anchor.operand, which follows from the two. The anchor lies `depth` levels further out.
// Null unless they have one value and one notion of equality.
Node* tie(const Equality& tied, const Equality& anchor, int depth);

// Tells the conditions that should be left to the reader, which are called open, from the rest.
class Openness {
 public:
  // `stored` is the query of the table that is being tried, or null.
  explicit Openness(Query* stored);

  [[nodiscard]] bool is_open(Node* condition, bool in_having = false) const;
  // Whether anything in it is open or comes from a policy.
  [[nodiscard]] bool is_open(Query* query) const;
  // Whether the table seems to have the condition. A wrong guess only costs the match.
  [[nodiscard]] bool is_stored(Node* condition, bool in_having = false) const;

 private:
  struct Outline {
    Outline(Node* condition, bool in_having);
    bool equates;
    std::vector<Node*> constants;
    std::multiset<AttrNumber> columns;
  };

  [[nodiscard]] bool has_own_constant(Node* condition, bool in_having) const;

  bool matching_;
  std::vector<Outline> stored_;
};

}  // namespace pg_trickle::lifting
