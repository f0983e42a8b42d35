// Numbers expressions and subqueries, so that two get the same number only if they have the same value.
//
// A term leaves out names, and the order of joins, conditions, keys and commuting operands. A column is known
// by the *place* of its relation. In the two levels that are being matched, the caller gives the places. In a
// subquery they are those that make its term least, which is the same term however its FROM is ordered.
#pragma once

#include <unordered_map>

#include "pg_trickle/matching/level.hpp"

namespace pg_trickle::matching {

using Term = int;
using TermSet = std::set<Term>;

class Dictionary {
 public:
  // `rest` is a node without its children, for what the parts do not say.
  Term term(std::vector<int64> parts, const Node* rest = nullptr);
  Term unique() { return ++last_; }
  // Self-joins within self-joins take exponential time.
  [[nodiscard]] bool is_exhausted() const;

 private:
  std::map<std::vector<int64>, std::vector<std::pair<const Node*, Term>>> terms_;
  Term last_ = 0;
  int64 lookups_ = 0;
};

// The terms of one level.
class Terms {
 public:
  // `placed` lists relations by their places. Any other has terms that no other level has.
  Terms(Dictionary& dictionary, const Level& level, std::vector<int> placed, Terms* outer = nullptr);

  // 0 for null.
  Term of(Node* expression);
  Term of_relation(int number) { return rows_of(number).term; }
  Term of_outer_join(const OuterJoin& join);
  Term of_key(const SortGroupClause& key);
  TermSet of_keys(const List* keys);
  TermSet of_conjuncts(Node* condition);
  Term of_grouping();
  // Grouping sets make a key NULL only where it is spelled as in GROUP BY. Whether a term would hide that.
  bool blurs_keys_of_sets();
  Term of_set_returning();
  Term of_distinct();
  Term of_order(const List* keys);
  Term of_limit();

  // Counted from 1; 0 for a relation without one.
  [[nodiscard]] int place_of(int number) const;
  // From now on, two columns of the level have the same term. Each is given by what column_of() returns.
  void equate(Term one, Term other);
  Term column_of(const Var& column);

 private:
  struct Rows {
    Term term;
    std::vector<Term> outputs{};  // none where a column is known by its position
    int width = 0;
  };

  Term compute(Node* node);
  Term of_variable(const Var& column);
  Term of_operator(OpExpr* call);
  Term of_window(Index reference);
  Term of_sublink(SubLink* link);
  Term of_parts(Node* node, std::vector<int64> parts);
  Term of_set(int tag, const TermSet& members);
  Term of_join(const Join& join);
  Term of_grouping_sets(const List* sets);
  Term of_set_operation(Node* operation);
  Term with_outputs(const Rows& rows);
  Term representative(Term column) const;
  const Rows& rows_of(int number);
  Rows of_entry(const RangeTblEntry& entry);
  Rows of_cte(const RangeTblEntry& entry);
  Rows of_subquery(Query* query);
  Rows of_level();

  Dictionary& dictionary_;
  const Level& level_;
  std::vector<int> placed_;
  Terms* outer_;
  std::map<int, Rows> rows_;
  std::map<Term, Term> equated_;
  std::unordered_map<const Node*, Term> known_;
};

}  // namespace pg_trickle::matching
