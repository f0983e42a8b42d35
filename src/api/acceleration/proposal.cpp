#include "pg_trickle/api/acceleration/proposal.hpp"

#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/lifting/keyed.hpp"
#include "pg_trickle/matching/normal_form.hpp"
#include "pg_trickle/pg/names.hpp"
#include "policies.hpp"
#include "printing.hpp"

namespace pg_trickle::api {
namespace {

using fmt::format;

UnkeyedParameter unkeyed(const Param& parameter) {
  return {
      ERRCODE_FEATURE_NOT_SUPPORTED,
      format("cannot accelerate the query because parameter ${} cannot become a key", parameter.paramid),
      "A parameter becomes a key where the query equates it with a column of a table that every row of the "
      "result has. Otherwise it may only filter or shape the finished rows.",
      format("Give its value in place of ${}. Or group by the column that it filters, or accelerate only the "
             "subquery that has it.",
             parameter.paramid)};
}

const TargetEntry* column_at(const Query* query, AttrNumber position) {
  return list_nth_node(TargetEntry, query->targetList, position - 1);
}

// A value too long for an index would make the table's refreshes fail.
bool fits_btree(const TargetEntry* column) {
  int32 typmod = PG(exprTypmod(pg::node(column->expr)));
  const Oid type = PG(getBaseTypeAndTypmod(exprType(pg::node(column->expr)), &typmod));
  constexpr int32 kLongestString = 260;
  return PG(lookup_type_cache(type, TYPECACHE_LT_OPR))->lt_opr != InvalidOid &&
         (PG(get_typlen(type)) > 0 || type == NUMERICOID ||
          ((type == VARCHAROID || type == BPCHAROID) && typmod >= 0 && typmod <= kLongestString));
}

// For a key that does not; null if there is none. A hash index is slow to add to where many rows share a
// value.
const char* index_method_for(const TargetEntry* column) {
  const Oid type = PG(getBaseType(exprType(pg::node(column->expr))));
  if ((type == TEXTOID || type == VARCHAROID) &&
      PG(get_collation_isdeterministic(exprCollation(pg::node(column->expr)))))
    return "spgist";
  return PG(GetDefaultOpClass(type, HASH_AM_OID)) != InvalidOid ? "hash" : nullptr;
}

// The keys, and then a column that is compared or gives the order. An aggregate changes too often for that.
void choose_index(const lifting::Keyed& keyed, Proposal& proposal) {
  constexpr size_t kMostColumns = 4;
  std::vector<AttrNumber>& columns = proposal.index_columns;
  const auto add = [&](AttrNumber position) {
    const TargetEntry* column = column_at(keyed.query, position);
    if (fits_btree(column) && std::ranges::count(columns, position) == 0 && columns.size() < kMostColumns)
      columns.push_back(position);
  };
  for (const AttrNumber key : keyed.keys) add(key);
  const char*& method = proposal.index_method;
  if (columns.empty() && !keyed.keys.empty()) {
    method = index_method_for(column_at(keyed.query, keyed.keys[0]));
    if (method != nullptr) columns = {keyed.keys[0]};
  } else if (const auto& next =
                 keyed.compared.empty() && keyed.reader->limitCount != nullptr ? keyed.order : keyed.compared;
             !next.empty() && !PG(contain_agg_clause(pg::node(column_at(keyed.query, next[0])->expr)))) {
    add(next[0]);
  }
  std::vector<std::string> names;
  names.reserve(columns.size());
  for (const AttrNumber position : columns)
    names.push_back(pg::quote_name(column_at(keyed.query, position)->resname));
  if (!names.empty()) proposal.index = format("USING {} ({})", method, fmt::join(names, ", "));
}

Proposal proposal_for(Query* level, const lifting::Keyed& keyed, const std::string& subject) {
  Proposal proposal{level, sql_of_merged(keyed.query), subject + "_accelerated"};
  if (!keyed.keys.empty())
    proposal.name_stem = format("{}_by_{}", subject, column_at(keyed.query, keyed.keys.back())->resname);
  proposal.is_copy = count_tables(keyed.query) == 1 && matching::sublevels(keyed.query).empty() &&
                     lifting::only_picks_columns(keyed.query);
  choose_index(keyed, proposal);
  return proposal;
}

// The reader's equalities on the columns of a subquery whose table it will read.
void add_keys_of_reader(const lifting::Keyed& reader, lifting::Keyed& keyed) {
  const Query* subquery = lifting::only_subquery(reader.query);
  for (const AttrNumber key : reader.keys) {
    const Var* column = castNode(Var, column_at(reader.query, key)->expr);
    const Expr* value = column->varattno > 0 ? column_at(subquery, column->varattno)->expr : nullptr;
    for (const TargetEntry* entry : pg::items<TargetEntry>(keyed.query->targetList)) {
      if (!entry->resjunk && PG(equal(entry->expr, value))) keyed.keys.push_back(entry->resno);
    }
  }
}

// The one that reads all of the level's tables, as in SELECT EXISTS (...); null if none does.
Query* sublevel_with_all_tables(Query* level) {
  for (Query* sublevel : level->hasRecursive ? std::vector<Query*>{} : matching::sublevels(level)) {
    if (count_tables(sublevel) == count_tables(level) && !PG(contain_vars_of_level(pg::node(sublevel), 1)))
      return sublevel;
  }
  return nullptr;
}

Proposal propose_for(Query* level, const std::string& subject, const lifting::Keyed* reader) {
  PG(check_stack_depth());
  lifting::Keyed keyed = lifting::keyed(level);
  Query* subquery = level->cteList == NIL ? lifting::only_subquery(level) : nullptr;
  if (subquery != nullptr && count_tables(subquery) == 0) subquery = nullptr;
  if (keyed.query == nullptr) {
    if (Query* part = subquery != nullptr ? subquery : sublevel_with_all_tables(level))
      return propose_for(part, subject, nullptr);
  }
  // A table for the subquery then costs no more, and answers other queries of that view too.
  if (subquery != nullptr && lifting::only_picks_columns(keyed.query) &&
      lifting::keyed(subquery).query != nullptr)
    return propose_for(subquery, subject, &keyed);
  if (keyed.query != nullptr) {
    if (reader != nullptr) add_keys_of_reader(*reader, keyed);
    return proposal_for(level, keyed, subject);
  }
  Query* finest = lifting::finest_groups(level);
  const lifting::Keyed parts = finest != nullptr ? lifting::keyed(finest) : keyed;
  if (parts.query == nullptr) refuse_obstacle(parts.obstacle);
  Proposal proposal = proposal_for(level, parts, subject);
  proposal.obstacle = keyed.obstacle;
  return proposal;
}

}  // namespace

void refuse_obstacle(Node* obstacle) {
  if (obstacle == nullptr) {
    throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED, "cannot accelerate the query as a whole",
                    "It has a subquery in its LIMIT, or a policy under a FULL JOIN.",
                    "Accelerate each of its subqueries.");
  }
  if (IsA(obstacle, Param)) throw unkeyed(*castNode(Param, obstacle));
  blame_policy(obstacle);
  throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED,
                  format("cannot accelerate the query because {} cannot become a key",
                         PG(deparse_expression(obstacle, NIL, false, false))),
                  "It can differ from reader to reader, and the query does not equate it with a column of a "
                  "table that every row of the result has.",
                  "Give its value in its place.");
}

Query* as_readers_see_it(Query* query) {
  check_only_reads(query);
  Query* copy = pg::copy(query);
  Query* expanded = linitial_node(Query, PG(QueryRewrite(copy)));
  add_readers_policies(expanded);
  return expanded;
}

std::vector<Oid> sources_of(Query* expanded) {
  std::vector<Oid> sources;
  for (const Oid relid : pg::relations_in(pg::node(expanded))) {
    if (PG(get_rel_relkind(relid)) != RELKIND_VIEW && std::ranges::count(sources, relid) == 0)
      sources.push_back(relid);
  }
  return sources;
}

size_t count_tables(Query* expanded) {
  return std::ranges::count_if(pg::relations_in(pg::node(expanded)),
                               [](Oid relid) { return PG(get_rel_relkind(relid)) != RELKIND_VIEW; });
}

Oid source_restricted_for(Oid role, Query* expanded) {
  for (const Oid source : sources_of(expanded)) {
    if (PG(check_enable_rls(source, role, true)) == RLS_ENABLED) return source;
  }
  return InvalidOid;
}

Proposal propose(Query* query) {
  Query* expanded = as_readers_see_it(query);
  matching::normalize(expanded, matching::Barriers::Ignored);
  if (count_tables(expanded) == 0) {
    throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED, "cannot accelerate a query that reads no table", "",
                    "If it calls a function that reads tables, accelerate the queries in that function.");
  }
  if (PG(contain_volatile_functions(pg::node(expanded)))) {
    throw pg::Error(
        ERRCODE_FEATURE_NOT_SUPPORTED, "cannot accelerate a query that calls a volatile function",
        "Its result can differ from one run to the next.",
        "Accelerate the subquery that does not, or declare the function STABLE or IMMUTABLE if it is.");
  }
  const std::string subject = PG(get_rel_name(pg::relations_in(pg::node(query)).front()));
  return propose_for(expanded, subject, nullptr);
}

}  // namespace pg_trickle::api
