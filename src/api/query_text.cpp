#include "pg_trickle/api/query_text.hpp"

#include "pg_trickle/api/arguments.hpp"
#include "pg_trickle/api/define.hpp"
#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::api {
namespace {

// Constants print and read back alike under these, and names resolve as they did at creation.
class TextSettings {
 public:
  explicit TextSettings(const catalog::Definition& definition) : owner_(definition) {
    pg::print_exactly(settings_.set("array_nulls", "on").set("xmloption", "content"));
  }

 private:
  refresh::AsOwner owner_;
  pg::LocalSettings settings_;
};

Node* as_written(Node* node) {
  PG(check_stack_depth());
  if (!IsA(node, Query)) {
    Node* bare = PG(strip_implicit_coercions(node));
    return pg::replace_children(bare, as_written);
  }
  // A list of aliases names columns by their position, which may be about to change.
  for (RangeTblEntry* entry : pg::items<RangeTblEntry>(castNode(Query, node)->rtable)) {
    if (entry->rtekind == RTE_RELATION && entry->alias != nullptr) entry->alias->colnames = NIL;
  }
  return pg::replace_children(node, as_written);
}

}  // namespace

std::string print_query(const catalog::Definition& definition) {
  Query* query = stored_query(definition.query_view);
  const TextSettings settings(definition);
  if (const std::string lost = analyze::lost_in_print(query); !lost.empty())
    throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED, "its query cannot be analysed again because of " + lost);
  Query* written = castNode(Query, as_written(pg::node(query)));
  return PG(pg_get_querydef(written, false));
}

Query* analyze_again(const catalog::Definition& definition, const std::string& text) {
  const TextSettings settings(definition);
  Query* query = analyze_select(text);
  for (TargetEntry* entry : pg::items<TargetEntry>(query->targetList)) {
    if (!entry->resjunk) entry->resname = PG(get_attname(definition.query_view, entry->resno, false));
  }
  return query;
}

}  // namespace pg_trickle::api
