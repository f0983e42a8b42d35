#include "pg_trickle/refresh/past.hpp"

#include "pg_trickle/delta/keys.hpp"
#include "pg_trickle/delta/part_sql.hpp"
#include "pg_trickle/refresh/context.hpp"
#include "pg_trickle/refresh/cursor.hpp"
#include "pg_trickle/refresh/source_delta.hpp"

namespace pg_trickle::refresh {
namespace {

using delta::operator+;

analyze::Analysis opened(const Compiled& compiled) {
  if (compiled.definition.mode != catalog::Mode::Full) return {};
  const delta::Stage& table = compiled.plan().stages.back();
  analyze::Analysis analysis = analyze::analyze(compiled.definition.query_view, table.column_names, "");
  analysis.plan.stages.back().table = table.table;
  return analysis;
}

// A source that is a stream table has the key of its query, whether or not it has a constraint.
std::optional<std::vector<int>> key_of(const analyze::Analysis& analysis) {
  std::map<int, std::vector<int>> upstream_keys;
  for (int source = 0; source < std::ssize(analysis.sources); ++source) {
    const auto upstream = catalog::find_definition(analysis.sources[source].relid);
    if (!upstream || upstream->key.empty()) continue;
    const pg::OpenRelation table(upstream->table, AccessShareLock);
    for (int attnum = 1; attnum <= table->rd_att->natts; ++attnum) {
      if (!TupleDescAttr(table->rd_att, attnum - 1)->attisdropped &&
          std::ranges::count(upstream->key, pg::live_position(table->rd_att, attnum)) > 0)
        upstream_keys[source].push_back(attnum);
    }
  }
  const auto key = delta::result_key(analysis.plan, upstream_keys);
  if (!key) return std::nullopt;
  std::vector<int> positions;
  for (const delta::ColumnId column : *key)
    positions.push_back(static_cast<int>(analysis.plan.stages.back().position(column)));
  return positions;
}

}  // namespace

std::optional<std::vector<int>> result_key(const Compiled& compiled) {
  return compiled.definition.mode == catalog::Mode::Full ? key_of(opened(compiled))
                                                         : key_of(compiled.analysis);
}

// Rows of a store, with the columns that one scan reads.
struct Past::Changed {
  delta::Rel rows;
  delta::ColumnList columns;
  delta::ColumnId weight, time, filled;
};

Past::Past(Compiled& compiled, const analyze::FrozenWhere& condition)
    : compiled_(compiled),
      opened_(opened(compiled)),
      analysis_(opened_.plan.stages.empty() ? compiled.analysis : opened_),
      keys_(analysis_, condition),
      key_(key_of(analysis_)) {}

int Past::number_of(int source) const {
  const auto found = std::ranges::find(analysis_.sources, compiled_.analysis.sources[source]);
  return static_cast<int>(found - analysis_.sources.begin());
}

bool Past::is_row_wise() const {
  return std::ranges::none_of(plan().stages, [](const delta::Stage& stage) {
    return stage.body->shape == delta::Shape::Blocking || stage.is_recomputed();
  });
}

std::vector<int> Past::identity() const { return key_.value_or(keys_.condition().positions()); }

std::optional<FrozenTest> Past::test_for(int source, const analyze::FrozenWhere& condition) const {
  const delta::Derivation* derivation = keys_.in_source(number_of(source));
  if (derivation == nullptr || !can_undo(source)) return std::nullopt;
  const capture::Columns& captured = compiled_.plan().captured.at(source);
  const auto unused = static_cast<delta::ColumnId>(plan().query.columns.size());
  delta::ColumnList columns(captured.size(), unused);
  for (const delta::ColumnId column : derivation->needs())
    columns.at(std::distance(captured.begin(), captured.find(plan().query.columns[column].attnum))) = column;
  return FrozenTest(condition,
                    change_slot(compiled_.analysis.sources[source].relid, captured)->tts_tupleDescriptor,
                    columns, unused, *derivation);
}

bool Past::can_undo(int source) const {
  const auto needed = plan().captured.find(number_of(source));
  const auto is_captured = [&](int attnum) {
    return attnum == delta::kPartitionAttnum || compiled_.plan().captured.at(source).contains(attnum);
  };
  return needed != plan().captured.end() && std::ranges::all_of(needed->second, is_captured) &&
         !delta::is_read_opaquely(plan(), needed->first);
}

bool Past::test_can_fail(int source) const {
  const delta::Query& query = plan().query;
  const auto can_fail = [&](const delta::Computed& step) {
    const bool renames =
        step.value.uses.size() == 1 && step.value.sql == delta::name(*step.value.uses.begin());
    return !renames && !query.columns[step.column].monotone;
  };
  const auto filters = [](const delta::Node* node) {
    return node->as<delta::Filter>() != nullptr || node->inputs.size() > 1;
  };
  const delta::Derivation* derivation = keys_.in_source(number_of(source));
  return derivation != nullptr && std::ranges::any_of(nodes(query.root), filters) &&
         (keys_.condition().computes() || std::ranges::any_of(derivation->steps, can_fail));
}

void Past::make_room(int source) {
  const TupleTableSlot* row =
      change_slot(compiled_.analysis.sources[source].relid, compiled_.plan().captured.at(source));
  TupleDesc columns =
      pg::numbered_columns(row->tts_tupleDescriptor, {{"time", INT8OID}, {"filled", INT8OID}});
  for (Stores* stores : {&late_, &closings_}) (*stores)[source] = std::make_unique<pg::RowStore>(columns);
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
  const bool is_told = keys_.in_source(number_of(source)) != nullptr;
  const bool is_record = origin.kind != changes::Origin::Present;
  if (!is_told) cuts_.insert(time_of(origin));
  // The partition may have no row left to tell of its arrival.
  if (!is_told && origin.filled != 0) cuts_.insert(origin.filled);
  late_.at(source)->add(row, {Int64GetDatum(is_told ? DT_NOEND : time_of(origin)),
                              Int64GetDatum(is_record && !is_told ? origin.filled : 0)});
}

void Past::note_closing(int source, TupleTableSlot* row, const changes::Origin& origin) {
  closing_times_.insert(origin.time);
  closers_[origin.transaction].insert(origin.time);
  closings_.at(source)->add(row, {Int64GetDatum(origin.time), Int64GetDatum(0)});
}

// Without rows if the store has none for that source.
Past::Changed Past::read(delta::Builder& builder, Stores& stores, const char* name,
                         const delta::Scan& scan) const {
  const auto is_scanned = [&](const auto& entry) {
    return number_of(entry.first) == scan.input.index && entry.second->size() > 0;
  };
  const auto store = std::ranges::find_if(stores, is_scanned);
  Changed changed{nullptr, {}, builder.fresh(), builder.fresh(), builder.fresh()};
  if (store == stores.end()) return changed;
  const capture::Columns& captured = compiled_.plan().captured.at(store->first);
  const delta::Named all{
      fmt::format("{}_{}", name, store->first),
      builder.fresh(captured.size()) + delta::ColumnList{changed.weight, changed.time, changed.filled}};
  store->second->publish(all.name);
  changed.rows = make(all);
  for (const delta::ColumnId column : scan.columns) {
    // A plan may divide its work by partitions, but no result depends on which one a row is in.
    const auto found = captured.find(plan().query.columns[column].attnum);
    changed.columns.push_back(found != captured.end() ? all.columns[std::distance(captured.begin(), found)]
                                                      : builder.compute(changed.rows, {"0::pg_catalog.oid"}));
  }
  return changed;
}

// Undoing a partition's arrival takes away all that it holds, so its records must then be left as they are.
delta::Rel Past::undo(delta::Builder& builder, const delta::Rel& scan, const delta::Exprs& bounds,
                      TimestampTz undone) {
  const Changed late = read(builder, late_, "late", *scan->as<delta::Scan>());
  if (!late.rows) return delta::within(scan, bounds);
  const delta::Expr is_undone = delta::sql("{0} >= {2} AND {1} < {2}", late.time, late.filled, undone);
  const delta::Named changes =
      builder.with("late", filter(late.rows, {is_undone}), late.columns + delta::ColumnList{late.weight});
  return delta::within(without_changes(builder, scan, bounds, changes), bounds);
}

delta::Rel Past::derive(delta::Builder& builder, size_t stage, const delta::Exprs& bounds,
                        TimestampTz undone) {
  return inlined(plan(), stage, [&](const delta::Rel& scan) { return undo(builder, scan, bounds, undone); });
}

void Past::run(const std::string& sql, const std::function<void(TupleTableSlot*)>& visit) const {
  Cursor([&] { return compiled_.plans.once(sql); }, {}, {.all_at_once = true})
      .for_each_batch([&](pg::RowStore& rows) { rows.drain(visit); });
}

std::unique_ptr<pg::RowStore> Past::new_rows() const {
  const pg::OpenRelation table(compiled_.definition.table, NoLock);
  return std::make_unique<pg::RowStore>(pg::numbered_columns(pg::live_columns(table.get()), {}));
}

void Past::add(const std::function<delta::Rel(delta::Builder&)>& rows, pg::RowStore& to) {
  const delta::Stage& table = plan().stages.back();
  delta::Builder builder(plan(), table, table.inputs);
  const delta::Rel added = rows(builder);
  run(builder.query(added, delta::references(table.columns)), [&](TupleTableSlot* row) { to.add(row, {}); });
}

delta::Rel Past::going_to(Period period, int source, delta::Rel rows) const {
  const delta::Derivation& derivation = *keys_.in_source(source);
  for (const delta::Computed& step : derivation.steps) rows = make(delta::Map{{step}}, {rows});
  return filter(rows, {keys_.frozen_in(period, derivation.keys)});
}

bool Past::has_unstored_removals(int source, Period period) {
  const int number = number_of(source);
  delta::Builder builder(plan(), plan().stages.back(), plan().stages.back().inputs);
  const delta::Rel scan = delta::scan_of(plan(), number);
  const std::string hashes = builder.query(
      going_to(period, number, delta::within(scan, keys_.bounds(period))),
      {delta::sql("({})::bigint", hash_of(delta::Locator::RowHash, scan->as<delta::Scan>()->columns))});
  pg::RowStore stored(pg::numbered_columns(PG(CreateTemplateTupleDesc(0)), {{"hash", INT8OID}}));
  {
    const InContext upstream({.stored = {{compiled_.definition.table, {analysis_.sources[number].relid}}}});
    run(hashes, [&](TupleTableSlot* row) { stored.add(row, {}); });
  }
  if (stored.size() == 0) return false;
  stored.publish("stored_upstream");
  bool found = false;
  run(fmt::format("TABLE stored_upstream EXCEPT ALL ({}) LIMIT 1", hashes),
      [&](TupleTableSlot*) { found = true; });
  return found;
}

// Only those that have a key, where the sources tell the keys.
std::set<TimestampTz> Past::ends_of_slices(Period period) {
  std::vector<TimestampTz> cuts(cuts_.upper_bound(period.from), cuts_.lower_bound(period.to));
  std::set<TimestampTz> ends;
  bool told = false;
  for (const auto& source : cuts.empty() ? decltype(plan().captured){} : plan().captured) {
    const delta::Derivation* derivation = keys_.in_source(source.first);
    if (derivation == nullptr) continue;
    told = true;
    delta::Builder builder(plan(), plan().stages.back(), plan().stages.back().inputs);
    const delta::Rel rows =
        undo(builder, delta::scan_of(plan(), source.first), keys_.bounds(period), DT_NOEND);
    const delta::ColumnList& keys = derivation->keys;
    std::optional<FrozenTest> is_frozen;
    const auto note_end = [&](TupleTableSlot* row) {
      if (!is_frozen) {
        is_frozen.emplace(keys_.condition(), PG(CreateTupleDescCopy(row->tts_tupleDescriptor)), keys,
                          builder.fresh(), delta::Derivation{keys});
      }
      const auto end =
          std::ranges::partition_point(cuts, [&](TimestampTz cut) { return !(*is_frozen)(row, cut); });
      if (end != cuts.end()) ends.insert(*end);
    };
    const std::string sql = builder.query(going_to(period, source.first, rows), delta::references(keys));
    // A key need not be defined for rows that the query leaves out.
    if (!succeeds([&] { run(sql, note_end); })) ends.insert(cuts.begin(), cuts.end());
  }
  if (!told) ends.insert(cuts.begin(), cuts.end());
  ends.insert(period.to);
  return ends;
}

std::unique_ptr<pg::RowStore> Past::as_frozen(size_t stage, Period period) {
  const delta::Stage& wanted = plan().stages[stage];
  std::unique_ptr<pg::RowStore> rows = stage + 1 == plan().stages.size() ? new_rows() : nullptr;
  if (!rows) {
    const pg::OpenRelation table(compiled_.storage.tables.at(stage), AccessShareLock);
    rows = std::make_unique<pg::RowStore>(pg::live_columns(table.get()));
  }
  TimestampTz from = period.from;
  for (const TimestampTz end : ends_of_slices(period)) {
    // A bound can fall for a while, and no row may be in two slices.
    const analyze::FrozenWhere& condition = keys_.condition();
    if (end != period.to && !condition.advances(from, end)) continue;
    const Period slice{from, end == period.to || condition.advances(end, period.to) ? end : period.to};
    delta::Builder builder(plan(), wanted, wanted.inputs);
    const delta::Rel part = filter(derive(builder, stage, keys_.bounds(slice), end),
                                   {keys_.frozen_in(slice, *keys_.in_stage(stage))});
    run(builder.query(part, delta::references(wanted.columns)),
        [&](TupleTableSlot* row) { rows->add(row, {}); });
    if ((from = slice.to) == period.to) break;
  }
  return rows;
}

void Past::add_closings(const std::function<delta::Rel(delta::Builder&, delta::Rel)>& admit,
                        pg::RowStore& to) {
  for (auto first = closing_times_.begin(); first != closing_times_.end();) {
    const auto cut = cuts_.upper_bound(*first);
    const TimestampTz end = cut != cuts_.end() ? *cut : DT_NOEND;
    const auto closed = [&](delta::Builder& builder) {
      const auto replace = [&](const delta::Rel& rel) {
        const delta::Scan& scan = *rel->as<delta::Scan>();
        if (keys_.in_source(scan.input.index) == nullptr) return undo(builder, rel, {}, end);
        const Changed own = read(builder, closings_, "closings", scan);
        if (!own.rows) return filter(rel, {{"false"}});
        return rename(filter(own.rows, {delta::sql("{0} >= {1} AND {0} < {2}", own.time, *first, end)}),
                      own.columns, scan.columns);
      };
      return admit(builder, inlined(plan(), plan().stages.size() - 1, replace));
    };
    add(closed, to);
    first = closing_times_.lower_bound(end);
  }
}

}  // namespace pg_trickle::refresh
