// Computes a query's expressions from a stream table's columns.
#pragma once

#include "pg_trickle/matching/conditions.hpp"
#include "pg_trickle/matching/stored_query.hpp"

namespace pg_trickle::matching {

// Where an expression cannot be computed, the result is null, or has a null within it, and `lack` is set.
class Columns {
 public:
  // The table is to be entry `number` of the query.
  Columns(Pairing& pairing, const Form& form, int number);

  // What the expression is for each joined row that went into a row of the table.
  Node* of_each_row(Node* expression);
  // The same, or any value that the server's comparisons under this collation cannot tell from that.
  Node* for_comparing(Node* expression, Oid collation);

  // What the table's rows have been through, and the query's are not to go through again.
  struct Done {
    bool windows = false;
    bool set_returning = false;
    bool choices = false;  // DISTINCT or a limit
  };
  // What the expression is where the query has one row for each of the table's.
  Node* of_stored_row(Node* expression, Done done);
  // A column that has this very expression, which holds no window; null if there is none, which is no lack.
  Node* find(Node* expression);

  using Translation = std::function<Node*(Node*)>;
  // The node with `translate` applied to its children, and to the level's columns within a subquery.
  Node* from_parts(Node* node, const Translation& translate);
  Node* fail(Obstacle obstacle);

  Obstacle lack;

 private:
  struct Stored {
    Node* expression;
    Var* column;
    bool has_window = false;
    bool is_uniform = true;     // all the rows of a group have this very value
    Oid equality = InvalidOid;  // for a key of the groups, by which they all have an equal one
  };

  const Stored* stored(Node* expression);
  Node* as_comparison(Node* node);
  Node* as_longer_period(Node* node);
  Node* within_subquery(Node* node, Index depth, const Translation& translate);

  Pairing& pairing_;
  const Form& form_;
  std::map<Term, Stored> stored_;
  TermSet keys_of_sets_;
};

}  // namespace pg_trickle::matching
