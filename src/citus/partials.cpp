#include "partials.hpp"

#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/pg/functions.hpp"
#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::citus {
namespace {

using fmt::format;

// Trees that are put together by hand are only printed. The server makes the one that is used.
Query* analysed_again(Query* query) {
  const pg::RunAs caller(GetUserId());
  return api::analyze_select(pg::query_sql(query));
}

TargetEntry* append_output(Query* query, void* value, const std::string& name) {
  const auto position = static_cast<AttrNumber>(list_length(query->targetList) + 1);
  TargetEntry* entry = PG(makeTargetEntry(static_cast<Expr*>(value), position, pstrdup(name.c_str()), false));
  query->targetList = PG(lappend(query->targetList, entry));
  return entry;
}

Aggref* with_function(const Aggref* call, Oid function) {
  Aggref* other = pg::copy(call);
  other->aggfnoid = function;
  other->aggtype = PG(get_func_rettype(function));
  return other;
}

// InvalidOid unless the average is that sum divided by the count.
Oid sum_behind(Oid average) {
  static const std::map<Oid, Oid> kSums{{F_AVG_INT2, F_SUM_INT2},     {F_AVG_INT4, F_SUM_INT4},
                                        {F_AVG_INT8, F_SUM_INT8},     {F_AVG_NUMERIC, F_SUM_NUMERIC},
                                        {F_AVG_FLOAT8, F_SUM_FLOAT8}, {F_AVG_INTERVAL, F_SUM_INTERVAL}};
  return kSums.contains(average) ? kSums.at(average) : InvalidOid;
}

std::string group_name(size_t position) { return format("group_{}", position + 1); }
std::string part_name(size_t position) { return format("part_{}", position + 1); }

}  // namespace

Partials::Partials(Query* query)
    : query_(pg::copy(query)), is_aggregate_(query->hasAggs || query->groupClause != NIL) {
  if (!is_aggregate_) return;
  PG(pg::compat::flatten_grouping(query_));
  if (query_->groupingSets != NIL) obstacle_ = "it has grouping sets that span shards";
  if (query_->hasTargetSRFs)
    obstacle_ = "it selects a set-returning function beside aggregates that span shards";
  for (SortGroupClause* key : pg::items<SortGroupClause>(query_->groupClause))
    groups_.push_back(PG(get_sortgroupclause_tle(key, query_->targetList)));
  for (Node* part : {pg::node(query_->targetList), query_->havingQual, query_->limitCount,
                     query_->limitOffset, pg::node(query_->windowClause)}) {
    pg::walk(part, [&](Node* node, int) { return add(node); });
    if (pg::contains(part, [](Node* node, int) { return IsA(node, SubLink); }))
      obstacle_ = "it has a subquery beside aggregates that span shards";
  }
}

// Returns whether what is below the node remains to be seen.
bool Partials::add(Node* node) {
  if (std::ranges::any_of(groups_, [&](TargetEntry* group) { return PG(equal(group->expr, node)); }))
    return false;
  if (IsA(node, Var) || IsA(node, GroupingFunc))
    obstacle_ = "it aggregates across shards, and selects a column that its GROUP BY does not list";
  if (IsA(node, Aggref)) add_aggregate(castNode(Aggref, node));
  return !IsA(node, Aggref);
}

void Partials::add_aggregate(Aggref* call) {
  const std::string name = PG(get_func_name(call->aggfnoid));
  const std::string type = pg::type_name(call->aggtype, -1);
  const bool is_plain =
      call->aggfnoid < FirstNormalObjectId && call->aggdistinct == NIL && call->aggorder == NIL;
  std::string combination;
  if (is_plain && name == "count") {
    combination = format("coalesce(sum({}), 0)::bigint", column_for(call));
  } else if (is_plain && pg::is_among(name, {"sum", "min", "max", "bool_and", "bool_or", "every", "bit_and",
                                             "bit_or", "bit_xor"})) {
    combination = format("{}({})::{}", name, column_for(call), type);
  } else if (const Oid sum = is_plain ? sum_behind(call->aggfnoid) : InvalidOid) {
    const std::string total = column_for(with_function(call, sum));
    combination =
        format("sum({}) / nullif(sum({}), 0)::{}", total, column_for(with_function(call, F_COUNT_ANY)),
               call->aggtype == NUMERICOID ? "numeric" : "float8");
  } else {
    obstacle_ = format("{}({}) cannot be put together from each shard's", name,
                       call->aggdistinct != NIL ? "DISTINCT" : "");
  }
  combinations_.emplace_back(call, combination);
}

std::string Partials::column_for(Aggref* part) {
  auto found = std::ranges::find_if(parts_, [&](Aggref* other) { return PG(equal(other, part)); });
  if (found == parts_.end()) found = parts_.insert(found, part);
  return part_name(found - parts_.begin());
}

Query* Partials::without_top() const {
  Query* query = pg::copy(query_);
  query->targetList = query->sortClause = query->distinctClause = query->windowClause = NIL;
  query->havingQual = query->limitCount = query->limitOffset = nullptr;
  query->hasDistinctOn = query->hasWindowFuncs = false;
  return query;
}

Query* Partials::rows_query() const {
  Query* query = without_top();
  query->groupClause = NIL;
  append_output(query, PG(makeBoolConst(true, false)), "present");
  return analysed_again(query);
}

Query* Partials::partial_query(Oid anchor, AttrNumber column) const {
  Query* query = without_top();
  Oid type = InvalidOid;
  int32 typmod = -1;
  Oid collation = InvalidOid;
  PG(get_atttypetypmodcoll(anchor, column, &type, &typmod, &collation));
  append_output(query, PG(makeNullConst(type, typmod, collation)), kShardKey);
  for (size_t i = 0; i < groups_.size(); ++i)
    append_output(query, groups_[i]->expr, group_name(i))->ressortgroupref = groups_[i]->ressortgroupref;
  for (size_t i = 0; i < parts_.size(); ++i) append_output(query, parts_[i], part_name(i));
  return analysed_again(query);
}

Query* Partials::combining_query(Oid partial_table) const {
  std::vector<std::string> values;
  std::vector<Node*> originals;
  for (TargetEntry* group : groups_) {
    values.push_back(group_name(originals.size()));
    originals.push_back(pg::node(group->expr));
  }
  const std::string grouping = values.empty() ? "" : format(" GROUP BY {}", fmt::join(values, ", "));
  for (const auto& [call, combination] : combinations_) {
    values.push_back(combination);
    originals.push_back(pg::node(call));
  }
  const pg::RunAs caller(GetUserId());
  Query* query = api::analyze_select(
      format("SELECT {} FROM {}{}", fmt::join(values, ", "), pg::relation_name(partial_table), grouping));
  PG(pg::compat::flatten_grouping(query));
  const std::vector<TargetEntry*> replacements = pg::items<TargetEntry>(query->targetList);
  const std::function<Node*(Node*)> replace = [&](Node* node) {
    const auto found =
        std::ranges::find_if(originals, [&](Node* original) { return PG(equal(original, node)); });
    if (found != originals.end()) return pg::node(replacements[found - originals.begin()]->expr);
    return node != nullptr ? pg::replace_children(node, replace) : nullptr;
  };
  Query* combined = pg::copy(query_);
  combined->targetList = castNode(List, replace(pg::node(combined->targetList)));
  combined->havingQual = replace(combined->havingQual);
  combined->cteList = NIL;
  combined->rtable = query->rtable;
  combined->jointree = query->jointree;
  return analysed_again(combined);
}

}  // namespace pg_trickle::citus
