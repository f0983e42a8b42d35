#include "pg_trickle/frozen/past.hpp"

namespace pg_trickle::frozen {
namespace {

// A stage's rows straight from the sources, with `read` in place of each scan of one.
Rel inlined(const delta::Plan& plan, size_t stage, const std::function<Rel(const Rel&)>& read) {
  return transform(plan.stages[stage].rule.whole(plan, plan.stages[stage]), [&](const Rel& rel) {
    const auto* scan = rel->as<delta::Scan>();
    if (scan == nullptr) return rel;
    if (scan->input.kind == delta::Input::Source) return read(rel);
    return rename(inlined(plan, scan->input.index, read), scan->columns, scan->columns);
  });
}

// A source's rows before `changes`, which have the scan's columns and a weight of 1 or -1. It is right only
// within the bounds.
//
// The rows that hash as a change does are set aside, and netted with the changes by their images. The others
// stay in a plain scan, so that the source's indexes serve whatever looks them up.
Rel without_changes(delta::Builder& builder, const Rel& scan, const delta::Exprs& bounds,
                    const delta::Named& changes) {
  const delta::Query& query = builder.plan.query;
  const ColumnList& columns = scan->as<delta::Scan>()->columns;
  const ColumnList changed(changes.columns.begin(), changes.columns.end() - 1);
  const delta::Expr same_hash = delta::sql("{} = {}", hash_of(delta::Locator::RowHash, columns),
                                           hash_of(delta::Locator::RowHash, changed));
  delta::Exprs match{same_hash};
  for (const delta::SourceIndex& index : query.sources[scan->as<delta::Scan>()->input.index].indexes) {
    for (size_t i = 0; i < columns.size() && !index.keys.empty(); ++i) {
      const delta::Column& column = query.columns[columns[i]];
      if (column.source_name == index.keys[0].column && !column.type.equals.empty())
        match.push_back(indexable_match(column.type, columns[i], changed[i]));
    }
  }
  Rel present = semi_join(refresh::within(scan, bounds), make(changes), match);
  Rel undone = make(changes);
  const ColumnList weight{builder.compute(present, {"1"})};
  const ColumnList negated{builder.compute(undone, delta::sql("-{}", changes.columns.back()))};
  Rel aside = make(delta::Union{columns + weight, {columns + weight, changed + negated}}, {present, undone});
  const delta::SortKeys by_image{{.column = builder.compute(aside, delta::sql("ROW({})", columns)),
                                  .by_operator = "OPERATOR(pg_catalog.*<)"}};
  const ColumnList counts = builder.fresh(3);
  const delta::Window equal_rows{
      {},
      {{counts[0], {"row_number()"}, by_image},
       {counts[1], {"rank()"}, by_image},
       {counts[2], delta::sql("sum({})", weight[0]), by_image, {"RANGE CURRENT ROW"}}}};
  aside = filter(make(equal_rows, {aside}), {delta::sql("{} - {} < {}", counts[0], counts[1], counts[2])});
  aside = make(builder.with("netted", aside, columns + weight));
  Rel all = scan;
  const ColumnList is_scanned{builder.compute(all, {"true"})};
  const ColumnList is_not{builder.compute(aside, {"false"})};
  all = make(delta::Union{columns + is_scanned, {columns + is_scanned, columns + is_not}}, {all, aside});
  return rename(anti_join(all, make(changes), {delta::reference(is_scanned[0]), same_hash}), columns,
                columns);
}

Rel scan_of(const Keys& keys, int source) {
  return make(keys.find([&](const delta::Node* node) {
                    return node->is<delta::Scan>() &&
                           node->as<delta::Scan>()->input == delta::Input{delta::Input::Source, source};
                  })
                  ->op);
}

}  // namespace

bool Past::can_undo(int source) const {
  const auto needed = keys.plan.captured.find(source);
  const auto is_captured = [&](int attnum) {
    return attnum == delta::kPartitionAttnum || keys.captured(source).contains(attnum);
  };
  const auto reads_opaquely = [&](const delta::Node* node) {
    const auto* opaque = node->as<delta::Generate>();
    return opaque != nullptr &&
           std::ranges::count(opaque->sources, source, &std::pair<int, ColumnList>::first) > 0;
  };
  return needed != keys.plan.captured.end() && std::ranges::all_of(needed->second, is_captured) &&
         keys.find(reads_opaquely) == nullptr;
}

void Past::make_room(int source, TupleDesc changes) {
  const pg::AllocateIn lasting(context_);
  TupleDesc columns = pg::numbered_columns(changes, {{"time", INT8OID}, {"filled", INT8OID}});
  for (Stores* stores : {&late_, &closings_}) stores->try_emplace(source, columns);
}

// Times do not order one transaction's changes to different sources. None is late for that transaction's
// closings, but for the deletes of one that goes on to take the closed rows away.
TimestampTz Past::time_of(const changes::Origin& origin) const {
  const auto own = closers_.find(origin.transaction);
  if (origin.transaction == 0 || own == closers_.end()) return origin.time;
  return origin.kind == changes::Origin::Deleted && archivers_.contains(origin.transaction)
             ? std::max(origin.time, *own->second.rbegin() + 1)
             : std::min(origin.time, *own->second.begin());
}

void Past::note_late(int source, TupleTableSlot* row, const changes::Origin& origin) {
  const bool has_keys = keys.is_in(source);
  const bool is_record = origin.kind != changes::Origin::Present;
  if (!has_keys) cuts_.insert(time_of(origin));
  // The partition may have no row left to tell of its arrival.
  if (!has_keys && origin.filled != 0) cuts_.insert(origin.filled);
  late_.at(source).add(row, {Int64GetDatum(has_keys ? DT_NOEND : time_of(origin)),
                             Int64GetDatum(is_record && !has_keys ? origin.filled : 0)});
}

void Past::note_closing(int source, TupleTableSlot* row, const changes::Origin& origin) {
  closing_times_.insert(origin.time);
  closers_[origin.transaction].insert(origin.time);
  closings_.at(source).add(row, {Int64GetDatum(origin.time), Int64GetDatum(0)});
}

// The stored changes to the scan's source that pass a `test` of their time {0} and their partition's {1}. Its
// columns and then the weight get those `names`. Null if the store has none.
Rel Past::read(Stores& stores, const char* name, const delta::Scan& scan, const std::string& test,
               const ColumnList& names) {
  const auto store = stores.find(scan.input.index);
  if (store == stores.end() || store->second.size() == 0) return nullptr;
  const capture::Columns& carried = keys.captured(store->first);
  const ColumnList values = table.builder().fresh(carried.size());
  const ColumnList extra = table.builder().fresh(3);
  const delta::Named all{fmt::format("{}_{}", name, store->first), values + extra};
  store->second.publish(all.name);
  Rel rows = filter(make(all), {delta::sql(test, extra[1], extra[2])});
  ColumnList columns;
  for (const delta::ColumnId column : scan.columns) {
    // A plan may divide its work by partitions, but no result depends on which one a row is in.
    const auto found = carried.find(keys.plan.query.columns[column].attnum);
    columns.push_back(found != carried.end() ? values[std::distance(carried.begin(), found)]
                                             : table.builder().compute(rows, {"0::pg_catalog.oid"}));
  }
  return rename(rows, columns + ColumnList{extra[0]}, names);
}

// Undoing a partition's arrival takes away all that it holds, so its records must then be left as they are.
Rel Past::undo(const Rel& scan, const delta::Exprs& bounds, TimestampTz undone) {
  delta::Builder& builder = table.builder();
  const ColumnList names = builder.fresh(scan->columns.size() + 1);
  const Rel late = read(late_, "late", *scan->as<delta::Scan>(),
                        fmt::format("{{0}} >= {0} AND {{1}} < {0}", undone), names);
  return refresh::within(
      late ? without_changes(builder, scan, bounds, builder.with("late", late, names)) : scan, bounds);
}

Rel Past::derive(const Restriction& rows, TimestampTz undone, std::optional<size_t> stage) {
  const auto read = [&](const Rel& scan) { return undo(scan, rows.bounds, undone); };
  return filter(inlined(keys.plan, stage.value_or(keys.last), read),
                {rows.on_stage(stage.value_or(keys.last))});
}

Rel Past::behind(Period period, int source) {
  const Restriction rows = keys.bounded(period);
  return rows.on_source(source, undo(scan_of(keys, source), rows.bounds, DT_NOEND));
}

// Only those that have a key, where the sources tell the keys.
std::set<TimestampTz> Past::ends_of_slices(Period period) {
  const std::vector<TimestampTz> cuts(cuts_.upper_bound(period.from), cuts_.lower_bound(period.to));
  std::set<TimestampTz> ends{period.to};
  if (cuts.empty()) return ends;
  if (keys.lineage.sources.empty()) ends.insert(cuts.begin(), cuts.end());
  for (const auto& source : keys.lineage.sources) {
    const ColumnList& key = source.second.keys;
    std::optional<pg::RowExpression> is_frozen;
    const auto note_end = [&](TupleTableSlot* row) {
      if (!is_frozen) {
        is_frozen = refresh::on_rows(keys.condition.test_at(key, refresh::kParameter),
                                     row->tts_tupleDescriptor, key, TIMESTAMPTZOID);
      }
      const auto end =
          std::ranges::partition_point(cuts, [&](TimestampTz cut) { return !is_frozen->holds(row, cut); });
      if (end != cuts.end()) ends.insert(*end);
    };
    const std::string sql = table.query(behind(period, source.first), key);
    // A key need not be defined for rows that the query leaves out.
    if (!pg::succeeds([&] { table.run(sql, note_end); })) ends.insert(cuts.begin(), cuts.end());
  }
  return ends;
}

void Past::add_as_frozen(Period period, Rows& to, std::optional<size_t> stage) {
  TimestampTz from = period.from;
  for (const TimestampTz end : ends_of_slices(period)) {
    // A bound can fall for a while, and no row may be in two slices.
    if (end != period.to && !keys.condition.advances(from, end)) continue;
    const Period slice{from, end == period.to || keys.condition.advances(end, period.to) ? end : period.to};
    to.insert(derive(keys.bounded(slice), end, stage));
    if ((from = slice.to) == period.to) break;
  }
}

void Past::for_closings(const std::function<void(const Rel&)>& visit) {
  for (auto first = closing_times_.begin(); first != closing_times_.end();) {
    const auto cut = cuts_.upper_bound(*first);
    const TimestampTz end = cut != cuts_.end() ? *cut : DT_NOEND;
    const auto replace = [&](const Rel& rel) {
      const delta::Scan& scan = *rel->as<delta::Scan>();
      if (!keys.is_in(scan.input.index)) return undo(rel, {}, end);
      const Rel own =
          read(closings_, "closings", scan, fmt::format("{{0}} >= {} AND {{0}} < {}", *first, end),
               scan.columns + table.builder().fresh(1));
      return own ? own : filter(rel, {{"false"}});
    };
    visit(inlined(keys.plan, keys.last, replace));
    first = closing_times_.lower_bound(end);
  }
}

}  // namespace pg_trickle::frozen
