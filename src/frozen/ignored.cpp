#include "pg_trickle/frozen/ignored.hpp"

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/catalog/ledger.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/rows.hpp"
#include "pg_trickle/refresh/source_delta.hpp"

namespace pg_trickle::frozen {
namespace {

using changes::Origin;

void store_ignored(Oid table, const IgnoredChanges& ignored) {
  catalog::Ledger("ignored").put(
      {table},
      {ObjectIdGetDatum(table), Int64GetDatum(ignored.total), Int64GetDatum(ignored.recent),
       TimestampTzGetDatum(ignored.last_at), pg::text_datum(ignored.column), ObjectIdGetDatum(ignored.type),
       pg::text_datum(ignored.lowest), pg::text_datum(ignored.highest)});
}

// Which of the source's rows the query keeps, as far as a row tells that by itself.
Restriction rows_kept(const Keys& keys, int source) {
  std::vector<const delta::Node*> readers;
  for (const delta::Stage& stage : keys.plan.stages) {
    const std::function<void(const delta::Rel&)> visit = [&](const delta::Rel& rel) {
      if (source_under(rel) == source && rel->free.empty()) return readers.push_back(rel.get());
      std::ranges::for_each(rel->inputs, visit);
    };
    visit(stage.body);
  }
  delta::Derivation derivation;
  delta::Exprs conditions;
  for (const delta::Node* node = readers.size() == 1 ? readers[0] : nullptr;
       node != nullptr && !node->inputs.empty(); node = node->inputs[0].get()) {
    if (const auto* map = node->as<delta::Map>()) derivation.steps = map->columns + derivation.steps;
    if (const auto* test = node->as<delta::Filter>()) conditions.insert(conditions.begin(), test->condition);
  }
  const delta::Expr all = delta::all_of(conditions);
  derivation.keys = delta::list_of(all.uses);
  return {{{}, {{source, derivation}}}, [all](const delta::ColumnList&) { return delta::Expr{all}; }};
}

// Made at the first late change, since most refreshes have none.
class LateTally {
 public:
  LateTally(const Keys& keys, const ChangesToJudge& pending, TupleDesc changes)
      : table_(keys.compiled.definition.table),
        position_(range_position(keys, pending.period.to)),
        is_kept_(
            rows_kept(keys, pending.source).on_changes(keys.plan.query, pending.source, changes, InvalidOid)),
        key_(range_key(keys).on_changes(keys.plan.query, pending.source, changes, InvalidOid)),
        type_(PG(lookup_type_cache(getBaseType(key_.type()), TYPECACHE_CMP_PROC_FINFO))),
        has_range_(type_->cmp_proc != InvalidOid) {
    const pg::OpenRelation table(table_, NoLock);
    const auto* column = TupleDescAttr(pg::live_columns(table.get()), position_);
    column_ = NameStr(column->attname);
    collation_ = column->attcollation;
  }

  // Returns false if the query leaves the row out.
  bool add(TupleTableSlot* row, bool is_counted_already) {
    if (!is_kept_.holds(row)) return false;
    if (!is_counted_already) ++count_;
    widen(key_.value(row));
    return true;
  }

  void store() {
    if (count_ == 0) return;
    const pg::LocalSettings settings;
    pg::print_exactly(settings);
    IgnoredChanges ignored = find_ignored_changes(table_);
    if (ignored.recent > 0) {
      has_range_ = has_range_ && ignored.column == column_ && ignored.type == type_->type_id;
      for (const std::string* text : {&ignored.lowest, &ignored.highest})
        has_range_ = has_range_ && pg::succeeds([&] { widen(parsed(*text)); });
    }
    ignored = {ignored.total + count_, ignored.recent + count_, GetCurrentTimestamp()};
    if (has_range_) {
      ignored.column = column_;
      ignored.type = type_->type_id;
      ignored.lowest = pg::printed(type_->type_id, range_[0]);
      ignored.highest = pg::printed(type_->type_id, range_[1]);
    }
    store_ignored(table_, ignored);
  }

 private:
  static int range_position(const Keys& keys, TimestampTz time) {
    const auto threshold = keys.condition.clock_threshold(time);
    return threshold ? threshold->positions()[0] : keys.condition.positions().at(0);
  }

  [[nodiscard]] Restriction range_key(const Keys& keys) const {
    const std::vector<int>& positions = keys.condition.positions();
    const auto place = std::ranges::find(positions, position_) - positions.begin();
    return {keys.lineage, [place](const delta::ColumnList& names) { return delta::reference(names[place]); }};
  }

  void widen(pg::Value value) {
    has_range_ = has_range_ && value;
    if (!value || !has_range_) return;
    for (const int end : {0, 1}) {
      const int order = is_empty_ ? 0
                                  : DatumGetInt32(PG(FunctionCall2Coll(&type_->cmp_proc_finfo, collation_,
                                                                       *value, range_.at(end))));
      if (!is_empty_ && (end == 0 ? order >= 0 : order <= 0)) continue;
      if (!is_empty_ && !type_->typbyval) pfree(DatumGetPointer(range_.at(end)));
      const pg::AllocateIn lasting(memory_);
      range_.at(end) = PG(datumCopy(*value, type_->typbyval, type_->typlen));
    }
    is_empty_ = false;
  }

  [[nodiscard]] Datum parsed(const std::string& text) const {
    return pg::call([&] {
      Oid input = InvalidOid;
      Oid parameter = InvalidOid;
      getTypeInputInfo(type_->type_id, &input, &parameter);
      return OidInputFunctionCall(input, pstrdup(text.c_str()), parameter, -1);
    });
  }

  MemoryContext memory_ = CurrentMemoryContext;
  Oid table_;
  int position_;
  pg::RowExpression is_kept_;
  pg::RowExpression key_;
  TypeCacheEntry* type_;
  bool has_range_;
  bool is_empty_ = true;
  std::string column_;
  Oid collation_ = InvalidOid;
  int64 count_ = 0;
  std::array<Datum, 2> range_{};
};

// Such as "hour::date = '2024-03-01'", for which the planner has no proof.
bool spans(const analyze::Condition& chosen, const IgnoredChanges& ignored) {
  const auto holds_at = [&](const std::string& end) {
    const std::string value = pg::quote_text(end) + "::" + PG(format_type_be_qualified(ignored.type));
    const Const* result = pg::evaluate(
        pg::parse_expression(chosen.text(), {{ignored.column, pg::parse_expression(value, {})}}));
    return !result->constisnull && DatumGetBool(result->constvalue);
  };
  return chosen.is_range_of(ignored.column) && holds_at(ignored.lowest) && holds_at(ignored.highest);
}

}  // namespace

std::string IgnoredChanges::rows(Oid table) const {
  const Oid present = PG(get_atttype(table, get_attnum(table, column.c_str())));
  if (present == InvalidOid || PG(getBaseType(present)) != type) return "";
  const std::string name = pg::quote_name(column);
  return lowest == highest
             ? fmt::format("{} = {}", name, pg::quote_text(lowest))
             : fmt::format("{} BETWEEN {} AND {}", name, pg::quote_text(lowest), pg::quote_text(highest));
}

IgnoredChanges find_ignored_changes(Oid table) {
  IgnoredChanges found;
  catalog::Ledger("ignored").find({table}, [&](catalog::LedgerRow& row) {
    row.value();
    found = {DatumGetInt64(row.datum()),
             DatumGetInt64(row.datum()),
             DatumGetTimestampTz(row.datum()),
             row.text(),
             DatumGetObjectId(row.datum()),
             row.text(),
             row.text()};
  });
  return GetCurrentTimestamp() - found.last_at < USECS_PER_DAY ? found : IgnoredChanges{found.total};
}

void count_ignored_changes(const Keys& keys, const ChangesToJudge& pending) {
  if (keys.condition.positions().empty()) return;
  const int source = pending.source;
  const Oid relid = keys.analysis.sources[source].relid;
  TupleTableSlot* slot = refresh::change_slot(relid, keys.captured(source));
  // A stream table's changes bear the time of its refresh, and reach the rows that freeze now.
  const TimestampTz latest = catalog::find_definition(relid) ? pending.period.from : pending.period.to;
  MemoryContext memory = CurrentMemoryContext;
  std::optional<LateTally> tally;
  // A key need not be defined for rows that the query leaves out.
  pg::succeeds([&] {
    const pg::RowExpression is_frozen = keys.test_changes(source, keys.condition, slot);
    const auto is_closed =
        keys.condition.tests_state()
            ? std::optional(keys.test_changes(source, keys.condition.without_bounds(), slot))
            : std::nullopt;
    // Of the old row of an update, which counts once whichever of its rows is late.
    bool was_late = false;
    bool was_counted = false;
    pending.changes.read(slot, changes::Extent::History, [&](TupleTableSlot* row, const Origin& origin) {
      const auto frozen_at = [&](TimestampTz time) {
        return is_frozen.holds(row, std::clamp(time, pending.period.from, latest));
      };
      if (origin.kind != Origin::New) was_late = was_counted = false;
      if (origin.kind == Origin::Deleted || origin.cancels_out || origin.left != 0) return;
      // A partition that came too late shows all of its rows, so its records would count them again.
      if ((origin.filled != 0 && frozen_at(origin.filled)) != (origin.kind == Origin::Present)) return;
      if (!frozen_at(std::max(origin.time, origin.filled))) return;
      const bool closes = origin.kind == Origin::New ? pending.may_close && !was_late
                                                     : origin.kind != Origin::Old && is_closed &&
                                                           is_closed->holds(row, pending.period.to);
      if (closes) return;
      if (!tally) {
        const pg::AllocateIn lasting(memory);
        tally.emplace(keys, pending, slot->tts_tupleDescriptor);
      }
      was_late = true;
      was_counted = tally->add(row, was_counted);
    });
  });
  if (tally) tally->store();
}

void accept_ignored_changes(Oid table) {
  if (const IgnoredChanges ignored = find_ignored_changes(table); ignored.recent > 0)
    store_ignored(table, {ignored.total});
}

void settle_ignored_changes(Oid table, const analyze::Condition& recomputed) {
  const IgnoredChanges ignored = find_ignored_changes(table);
  if (ignored.recent == 0) return;
  const pg::Bindings columns = pg::columns_by_name(pg::live_columns(pg::OpenRelation(table, NoLock).get()));
  const auto clauses = [&](const std::string& text) {
    Node* tree = pg::parse_expression(text.empty() ? "true" : text, columns);
    return pg::list_of(analyze::conjuncts(PG(eval_const_expressions(nullptr, tree))));
  };
  const std::string rows = ignored.rows(table);
  bool covered = false;
  // A value of the range may be unreadable by now, as is a label that has been renamed.
  pg::succeeds([&] {
    List* chosen = clauses(recomputed.text());
    List* late = chosen != NIL ? clauses(rows) : NIL;
    covered = PG(predicate_implied_by(chosen, late, false)) || (!rows.empty() && spans(recomputed, ignored));
  });
  if (covered) accept_ignored_changes(table);
}

}  // namespace pg_trickle::frozen
