// Tries stream tables on each level of a statement.
#pragma once

#include "pg_trickle/matching/match.hpp"

namespace pg_trickle::matching {

// Whether anything in it could be answered from a table.
bool only_reads(Query* statement);

// It works on a copy of a statement whose views and policies are expanded. `is_cursor` says that rows may be
// named by WHERE CURRENT OF.
class Search {
 public:
  Search(Query* statement, bool is_cursor);

  // The closest that the table comes at any level.
  Match best_for(const StoredQuery& table);

  struct Rewritten {
    Query* statement;
    std::vector<Oid> tables;  // none if it is as it was
  };
  // From the outside in, each level is given to the first of `tables` that answers it.
  [[nodiscard]] Rewritten rewritten(const std::vector<std::shared_ptr<const StoredQuery>>& tables) const;

 private:
  struct Candidate {
    Candidate(Query* query, bool is_cursor);
    Match match_with(const StoredQuery& table);
    Match match_with_keys(const Form& form) const;

    Level level;
    Obstacle obstacle{};
    std::set<Oid> tables;
  };

  Query* statement_;
  bool is_cursor_;
  std::vector<Candidate> candidates_;
};

}  // namespace pg_trickle::matching
