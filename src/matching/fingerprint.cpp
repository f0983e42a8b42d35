// The commonest nodes are visited here, since the server's walkers would cost more than the hashing.
#include "pg_trickle/matching/fingerprint.hpp"

namespace pg_trickle::matching {
namespace {

constexpr uint64 mixed(uint64 hash, uint64 value) {
  constexpr uint64 kPrime = 0x100000001b3;
  return (hash ^ value) * kPrime + (hash >> 32);
}

constexpr uint64 pair_of(uint64 first, uint32 second) { return first << 32 | second; }

// What the node says beside its tag and its children.
[[gnu::hot]] uint64 detail_of(const Node* node) {
  switch (nodeTag(node)) {
    case T_ScalarArrayOpExpr:
      return castNode(ScalarArrayOpExpr, node)->opno * 2 + (castNode(ScalarArrayOpExpr, node)->useOr ? 1 : 0);
    case T_FuncExpr:
      return castNode(FuncExpr, node)->funcid;
    case T_Aggref:
      return castNode(Aggref, node)->aggfnoid;
    case T_WindowFunc:
      return castNode(WindowFunc, node)->winfnoid;
    case T_BoolExpr:
      return castNode(BoolExpr, node)->boolop;
    case T_NullTest:
      return castNode(NullTest, node)->nulltesttype;
    case T_BooleanTest:
      return castNode(BooleanTest, node)->booltesttype;
    case T_MinMaxExpr:
      return castNode(MinMaxExpr, node)->op;
    case T_CoerceViaIO:
      return castNode(CoerceViaIO, node)->resulttype;
    case T_CollateExpr:
      return castNode(CollateExpr, node)->collOid;
    case T_FieldSelect:
      return castNode(FieldSelect, node)->fieldnum;
    case T_SQLValueFunction:
      return castNode(SQLValueFunction, node)->op;
    case T_GroupingSet:
      return castNode(GroupingSet, node)->kind + (list_length(castNode(GroupingSet, node)->content) << 8);
    case T_SubLink:
      return castNode(SubLink, node)->subLinkType;
    case T_JoinExpr:
      return castNode(JoinExpr, node)->jointype;
    case T_SetOperationStmt:
      return castNode(SetOperationStmt, node)->op * 2 + (castNode(SetOperationStmt, node)->all ? 1 : 0);
    case T_SortGroupClause:
      return pair_of(castNode(SortGroupClause, node)->tleSortGroupRef * 2 +
                         (castNode(SortGroupClause, node)->nulls_first ? 1 : 0),
                     castNode(SortGroupClause, node)->sortop);
    case T_WindowClause:
      return castNode(WindowClause, node)->frameOptions;
    default:
      return 0;
  }
}

}  // namespace

[[gnu::hot]] uint32 hash_of_constant(const Const& value) {
  if (value.constisnull) return 0;
  if (value.constbyval) return murmurhash32(static_cast<uint32>(value.constvalue));
  constexpr size_t kBytesHashed = 64;
  const size_t size = datumGetSize(value.constvalue, false, value.constlen);
  return hash_bytes(reinterpret_cast<const unsigned char*>(DatumGetPointer(value.constvalue)),
                    static_cast<int>(std::min(size, kBytesHashed)));
}

[[gnu::hot]] Fingerprint::Fingerprint(Query* statement) { PG(add_query(*statement)); }

[[gnu::hot]] void Fingerprint::add_list(const List* list) {
  if (list == NIL) return;
  shape_ = mixed(shape_, list->length);
  for (int i = 0; i < list->length; ++i) add(static_cast<Node*>(list->elements[i].ptr_value), this);
}

[[gnu::hot]] void Fingerprint::add_query(const Query& query) {
  check_stack_depth();
  shape_ = mixed(shape_, pair_of(list_length(query.groupClause) + (list_length(query.rowMarks) << 16),
                                 list_length(query.distinctClause) + (query.limitOption << 16) +
                                     (query.commandType << 24)));
  for (int i = 0; i < list_length(query.rtable); ++i) {
    const auto* entry = list_nth_node(RangeTblEntry, query.rtable, i);
    shape_ =
        mixed(shape_, pair_of(entry->relid, (entry->inh ? 1 : 0) + (entry->tablesample != nullptr ? 2 : 0)));
    add_list(entry->securityQuals);
    if (entry->rtekind == RTE_RELATION) continue;
    if (entry->subquery != nullptr) add_query(*entry->subquery);
    add_list(entry->functions);
    add_list(entry->values_lists);
  }
  add_list(query.targetList);
  add(query.jointree->quals, this);
  for (int i = 0; i < list_length(query.jointree->fromlist); ++i) {
    auto* item = static_cast<Node*>(list_nth(query.jointree->fromlist, i));
    if (!IsA(item, RangeTblRef)) add(item, this);
  }
  add_list(query.groupClause);
  add_list(query.groupingSets);
  add_list(query.windowClause);
  add_list(query.sortClause);
  add_list(query.cteList);
  if (query.havingQual != nullptr) add(query.havingQual, this);
  if (query.setOperations != nullptr) add(query.setOperations, this);
  if (query.limitCount != nullptr) add(query.limitCount, this);
  if (query.limitOffset != nullptr) add(query.limitOffset, this);
}

[[gnu::hot]] bool Fingerprint::add(Node* node, Fingerprint* print) {
  if (node == nullptr) return false;
  uint64& hash = print->shape_;
  if (IsA(node, TargetEntry)) {
    hash += castNode(TargetEntry, node)->ressortgroupref * 2 + (castNode(TargetEntry, node)->resjunk ? 1 : 0);
    node = pg::node(castNode(TargetEntry, node)->expr);
  }
  if (IsA(node, Var)) {
    const Var* column = castNode(Var, node);
    hash = mixed(hash, pair_of(column->varno + (column->varlevelsup << 16), column->varattno));
  } else if (IsA(node, Param)) {
    hash = mixed(hash, pair_of(T_Param, castNode(Param, node)->paramid));
  } else if (IsA(node, Const)) {
    hash = mixed(hash, pair_of(T_Const, castNode(Const, node)->consttype));
    print->constants_ = lappend(print->constants_, node);
  } else if (IsA(node, OpExpr)) {
    hash = mixed(hash, pair_of(T_OpExpr, castNode(OpExpr, node)->opno));
    print->add_list(castNode(OpExpr, node)->args);
  } else if (IsA(node, List)) {
    print->add_list(castNode(List, node));
  } else if (IsA(node, Query)) {
    print->add_query(*castNode(Query, node));
  } else {
    hash = mixed(mixed(hash, nodeTag(node)), detail_of(node));
    if (!IsA(node, GroupingSet)) expression_tree_walker(node, as_walker(add), print);
  }
  return false;
}

[[gnu::hot]] uint64 Fingerprint::telling_apart(std::span<const uint32> notable) const {
  std::array<uint32, 16> seen;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  auto* end = seen.begin();
  uint64 result = shape_;
  for (int i = 0; i < list_length(constants_); ++i) {
    const uint32 hash = hash_of_constant(*list_nth_node(Const, constants_, i));
    const auto* const first = std::find(seen.begin(), end, hash);
    if (first == end && end != seen.end()) *end++ = hash;
    result =
        mixed(result, std::ranges::binary_search(notable, hash) ? pair_of(1, hash) : first - seen.begin());
  }
  return result;
}

uint64 Fingerprint::of_all() const {
  uint64 result = ~shape_;
  for (const Const* value : pg::items<Const>(constants_)) result = mixed(result, hash_of_constant(*value));
  return result;
}

}  // namespace pg_trickle::matching
