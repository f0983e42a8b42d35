#include "pg_trickle/matching/rollup.hpp"

#include "pg_trickle/analyze/rewrite.hpp"
#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/lifting/aggregates.hpp"
#include "pg_trickle/pg/functions.hpp"
#include "pg_trickle/pg/relations.hpp"

namespace pg_trickle::matching {
namespace {

using analyze::converted;
using lifting::aggregate_of;

Node* call_of(Oid function, Node* first, Node* second) {
  return pg::node(PG(makeFuncExpr(function, get_func_rettype(function), lappend(lappend(NIL, first), second),
                                  InvalidOid, InvalidOid, COERCE_EXPLICIT_CALL)));
}

Node* bigint(int64 value) {
  return pg::node(
      PG(makeConst(INT8OID, -1, InvalidOid, sizeof(int64), Int64GetDatum(value), false, FLOAT8PASSBYVAL)));
}

Oid sum_for(Oid type) {
  static const std::map<Oid, Oid> kSums{{INT2OID, F_SUM_INT2},         {INT4OID, F_SUM_INT4},
                                        {INT8OID, F_SUM_INT8},         {NUMERICOID, F_SUM_NUMERIC},
                                        {FLOAT4OID, F_SUM_FLOAT4},     {FLOAT8OID, F_SUM_FLOAT8},
                                        {INTERVALOID, F_SUM_INTERVAL}, {MONEYOID, F_SUM_MONEY}};
  return kSums.at(type);
}

// A snapshot from before a constraint can see rows that break it.
bool is_older_than_snapshot(Oid table, AttrNumber column) {
  return ActiveSnapshotSet() && pg::call([&] {
           HeapTuple row = SearchSysCacheAttNum(table, column);
           const TransactionId writer = HeapTupleHeaderGetXmin(row->t_data);
           ReleaseSysCache(row);
           return !XidInMVCCSnapshot(writer, GetActiveSnapshot());
         });
}

// Each of these returns null where the table lacks what it needs.
class Rollup {
 public:
  Rollup(const Pairing& pairing, Columns& columns, Aggref* call)
      : pairing_(pairing),
        columns_(columns),
        call_(call),
        name_(analyze::is_builtin(call->aggfnoid) ? analyze::function_name(call->aggfnoid) : ""),
        value_(call->args != NIL ? pg::node(linitial_node(TargetEntry, call->args)->expr) : nullptr) {}

  Node* result() {
    const bool is_idempotent =
        pg::is_among(name_, {"min", "max", "bool_and", "bool_or", "every", "bit_and", "bit_or"});
    if (call_->aggdistinct != NIL) return ignoring_duplicates();
    if (call_->aggorder != NIL) return nullptr;
    if (name_ == "count") return count();
    if (name_ == "sum") return sum();
    if (name_ == "avg") return average();
    Node* combined = is_idempotent || name_ == "bit_xor" ? of_itself() : nullptr;
    return combined == nullptr && is_idempotent ? ignoring_duplicates() : combined;
  }

 private:
  // A column that has an aggregate for each group, and which of the groups count.
  struct Partial {
    Node* column;
    Node* filter;
  };

  Node* attempt(const std::function<Node*()>& translate) {
    const Obstacle before = std::exchange(columns_.lack, {});
    Node* result = translate();
    return std::exchange(columns_.lack, before) ? nullptr : result;
  }
  Node* of_each_row(Node* expression) {
    return attempt([&] { return columns_.of_each_row(expression); });
  }

  std::optional<Partial> partial(Aggref* call) {
    if (Node* column = columns_.find(pg::node(call))) return Partial{column, nullptr};
    Node* filter = of_each_row(pg::node(call->aggfilter));
    if (filter == nullptr) return std::nullopt;
    Aggref* unfiltered = pg::copy(call);
    unfiltered->aggfilter = nullptr;
    Node* column = columns_.find(pg::node(unfiltered));
    return column != nullptr ? std::optional(Partial{column, filter}) : std::nullopt;
  }
  std::optional<Partial> partial(Oid function, Node* value) {
    return partial(aggregate_of(function, value, pg::node(call_->aggfilter)));
  }

  Node* of_itself() {
    const auto kept = partial(call_);
    if (!kept) return nullptr;
    Aggref* call = aggregate_of(call_->aggfnoid, kept->column, kept->filter);
    call->aggtype = call_->aggtype;
    call->aggcollid = call_->aggcollid;
    return pg::node(call);
  }

  // One row then does for all of its group.
  Node* ignoring_duplicates() {
    const bool only_compares = pg::is_among(name_, {"min", "max", "count"}) && call_->aggorder == NIL;
    const Columns::Translation part = [&](Node* node) {
      if (IsA(node, List) || IsA(node, TargetEntry)) return columns_.from_parts(node, part);
      return only_compares && node == value_ ? columns_.for_comparing(node, call_->inputcollid)
                                             : columns_.of_each_row(node);
    };
    return attempt([&] { return columns_.from_parts(pg::node(call_), part); });
  }

  [[nodiscard]] bool is_never_null() const {
    if (IsA(value_, Const)) return !castNode(Const, value_)->constisnull;
    const Var* column = IsA(value_, Var) ? castNode(Var, value_) : nullptr;
    if (column == nullptr || column->varlevelsup > 0 || column->varattno <= 0 ||
        std::ranges::count(pairing_.asked.join.relations, column->varno) == 0)
      return false;
    const RangeTblEntry* entry = pairing_.asked.entry(column->varno);
    // A child by plain inheritance can drop the constraint.
    if (entry->rtekind != RTE_RELATION || entry->relkind != RELKIND_RELATION ||
        pg::has_flag(entry->relid, &FormData_pg_class::relhassubclass))
      return false;
    const pg::OpenRelation table(entry->relid, NoLock);
    return !immediate::is_immediate(entry->relid) &&
           pg::compat::is_never_null(table->rd_att, column->varattno) &&
           is_older_than_snapshot(entry->relid, column->varattno);
  }

  Node* count() {
    auto kept = value_ != nullptr ? partial(F_COUNT_ANY, value_) : std::nullopt;
    if (!kept) {
      kept = partial(F_COUNT_, nullptr);
      if (kept && value_ != nullptr && !is_never_null()) {
        Node* value = attempt([&] { return columns_.for_comparing(value_, PG(exprCollation(value_))); });
        if (value == nullptr) return nullptr;
        kept->column = PG(pg::unless_null(lappend(NIL, value), kept->column));
      }
    }
    if (!kept) return nullptr;
    CoalesceExpr* total = PG(makeNode(CoalesceExpr));
    total->coalescetype = INT8OID;
    total->args = pg::list_of<Node>(
        {converted(pg::node(aggregate_of(F_SUM_INT8, kept->column, kept->filter)), INT8OID), bigint(0)});
    return pg::node(total);
  }

  Node* sum() {
    const Oid type = PG(getBaseType(exprType(value_)));
    const Oid total = PG(get_func_rettype(sum_for(type)));
    if (const auto kept = partial(sum_for(type), value_))
      return converted(pg::node(aggregate_of(sum_for(total), kept->column, kept->filter)), total);
    // A value that all of a group's rows share counts once for each.
    const auto rows = total == INT8OID || total == NUMERICOID ? partial(F_COUNT_, nullptr) : std::nullopt;
    Node* value = rows ? of_each_row(value_) : nullptr;
    if (value == nullptr) return nullptr;
    Node* product = call_of(F_NUMERIC_MUL, converted(value, NUMERICOID), converted(rows->column, NUMERICOID));
    return converted(pg::node(aggregate_of(F_SUM_NUMERIC, product, rows->filter)), total);
  }

  Node* average() {
    // Its sum is kept in single precision, and its average is not.
    if (call_->aggfnoid == F_AVG_FLOAT4) return nullptr;
    Node* total = sum();
    Node* rows = total != nullptr ? count() : nullptr;
    if (rows == nullptr) return nullptr;
    const Oid type = call_->aggtype;
    return call_of(type == NUMERICOID  ? F_NUMERIC_DIV
                   : type == FLOAT8OID ? F_FLOAT8DIV
                                       : F_INTERVAL_DIV,
                   converted(total, type), converted(rows, type == NUMERICOID ? NUMERICOID : FLOAT8OID));
  }

  const Pairing& pairing_;
  Columns& columns_;
  Aggref* call_;
  std::string name_;  // empty unless it is built in
  Node* value_;
};

Node* of_no_rows(Node* node, Columns& columns) {
  if (!IsA(node, Aggref))
    return columns.from_parts(node, [&](Node* part) { return of_no_rows(part, columns); });
  return pg::node(lifting::over_no_rows(castNode(Aggref, node)));
}

}  // namespace

Node* rolled_up(Aggref* call, const Pairing& pairing, Columns& columns) {
  // It belongs to a level above.
  if (call->agglevelsup > 0) return pg::node(call);
  Node* result = call->aggkind == AGGKIND_NORMAL ? Rollup(pairing, columns, call).result() : nullptr;
  return result != nullptr ? result
                           : columns.fail({Obstacle::Aggregate, analyze::function_name(call->aggfnoid)});
}

// The executor gives a column that is neither grouped nor aggregated the value that it has in the first row.
Node* unless_empty(Node* value, Node* original, Columns& columns) {
  Node* otherwise = of_no_rows(original, columns);
  if (columns.lack) return nullptr;
  Node* has_row = call_of(F_INT8GT, pg::node(aggregate_of(F_COUNT_, nullptr, nullptr)), bigint(0));
  auto* choice = castNode(CaseExpr, PG(pg::only_when(has_row, value)));
  choice->defresult = reinterpret_cast<Expr*>(otherwise);
  return pg::node(choice);
}

}  // namespace pg_trickle::matching
