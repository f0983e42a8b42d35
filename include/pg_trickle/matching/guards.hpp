// Guards are the conditions of policies and security barriers. The original tests each before it joins, and
// before any condition of the reader's. On a stream table's rows they all meet, and one of the reader's own
// making could reveal the rows that a later one hides.
#pragma once

#include "pg_trickle/lifting/keyed.hpp"

namespace pg_trickle::matching {

// Each puts the guards of `level` in an order that is safe, or returns false.
bool order_guards(std::vector<Node*>& guards, Query* level);
// `rows` computes the columns of `keyed.query` from the table's.
bool order_guards(lifting::Keyed& keyed, Query* level, const Query& rows);

}  // namespace pg_trickle::matching
