// Gives a level of a query further columns, and makes keys of them.
#pragma once

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::lifting {

// The entries of the target list that are not junk.
std::vector<TargetEntry*> outputs_of(const Query* level);
// An aggregate with no GROUP BY.
bool gives_one_row(const Query* level);
bool is_among(List* clauses, const Query* level, Node* expression);
// Whether each group, window partition and DISTINCT of the level has one value of the expression.
bool is_common_key(const Query* level, Node* expression);

// Makes the level return the expression, and gives that column as a reader of the level sees it: as one of
// its first relation. The columns that it already returns keep their places.
Var* expose(Query* level, Node* expression);
// The same, and adds it to each GROUP BY, PARTITION BY and DISTINCT of the level.
Var* add_key(Query* level, Node* key);
// An expression of the level's target list or HAVING, as its reader would compute it from exposed columns.
Node* over_columns(Query* level, Node* expression);
// A copy of the expression, in which each largest part for which `replacement` gives a node is replaced.
Node* replaced(Node* expression, const std::function<Node*(Node*)>& replacement);

RangeTblEntry* entry_for(Query* subquery);
// Names the columns that the entry's subquery has gained.
void name_new_columns(RangeTblEntry* entry);
// SELECT * FROM (subquery)
Query* select_from(Query* subquery);

// Whether limit_each_key() can take the level.
bool has_constant_limit(const Query* level);
// Applies the level's LIMIT and OFFSET to the rows of each value of these columns.
void limit_each_key(Query* level, const std::vector<Var*>& keys);

}  // namespace pg_trickle::lifting
