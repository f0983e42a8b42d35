#include "pg_trickle/refresh/statements.hpp"

#include "pg_trickle/delta/join_order.hpp"
#include "pg_trickle/delta/printer.hpp"
#include "pg_trickle/delta/probe.hpp"
#include "pg_trickle/delta/stage_sql.hpp"

namespace pg_trickle::refresh {
namespace {

int magnitude_of(Compiled& compiled, delta::Input input, const pg::RowStore& rows) {
  return compiled.plans.magnitude(delta::delta_name(input), rows.size());
}

std::string size_of(Compiled& compiled, size_t stage) {
  const pg::OpenRelation table(compiled.storage.tables[stage], AccessShareLock);
  return fmt::format(
      " s{}:{}", stage,
      compiled.plans.magnitude(std::to_string(stage), PG(RelationGetNumberOfBlocks(table.get()))));
}

}  // namespace

std::string plan_key(Compiled& compiled, size_t stage, const Deltas& deltas) {
  std::string key = size_of(compiled, stage);
  for (const delta::Input input : compiled.plan().stages[stage].inputs) {
    if (input.kind == delta::Input::Stage) key += size_of(compiled, input.index);
    if (deltas.contains(input))
      key +=
          fmt::format(" {}:{}", delta::delta_name(input), magnitude_of(compiled, input, *deltas.at(input)));
  }
  return key;
}

TupleDesc weighted_columns(const Compiled& compiled, size_t stage) {
  const pg::OpenRelation table(compiled.storage.tables[stage], AccessShareLock);
  return pg::numbered_columns(pg::live_columns(table.get()), {{"w", INT4OID}});
}

Statements::Statements(Compiled& compiled, size_t stage, delta::Changed changed, const Deltas& deltas,
                       std::string key)
    : compiled_(compiled),
      index_(stage),
      stage_(compiled.plan().stages[stage]),
      changed_(std::move(changed)),
      deltas_(deltas),
      key_(std::move(key)) {}

std::optional<delta::Variant> Statements::prepare() {
  return stage_.rule.prepare(compiled_.plan(), stage_, *this);
}

std::unique_ptr<Cursor> Statements::open(const std::string& label, const std::function<std::string()>& sql,
                                         Cursor::Options options) {
  std::string key = label + key_;
  for (const auto& [name, rows] : named_)
    key += fmt::format(" {}:{}", name,
                       compiled_.plans.magnitude(fmt::format("{} {}", index_, name), rows->size()));
  options.hints.is_delta = true;
  options.hints.keeps_join_order = delta::keeps_join_order(compiled_.plan(), stage_, changed_);
  options.hints.named_rows = [this](std::string_view name) { return rows_named(name); };
  return std::make_unique<Cursor>([&] { return compiled_.plans.saved(key, sql); }, stage_.layout(), options);
}

pg::RowStore* Statements::rows_named(std::string_view name) const {
  for (const auto& [input, rows] : deltas_) {
    if (delta::delta_name(input) == name) return rows.get();
  }
  const auto rows = named_.find(std::string(name));
  return rows != named_.end() ? rows->second.get() : nullptr;
}

std::unique_ptr<Cursor> Statements::open_delta(const delta::Variant& variant) {
  const Context::Fold* fold = InContext::find(&Context::fold);
  delta::Circumstances circumstances{.follows_all_rows = compiled_.definition.frozen_where.empty() &&
                                                         (fold == nullptr || !fold->is_restricted)};
  const auto sql = [&] {
    for (const auto& [input, rows] : deltas_) {
      if (changed_.contains(input)) circumstances.magnitudes[input] = magnitude_of(compiled_, input, *rows);
    }
    return delta::delta_sql(compiled_.plan(), stage_, changed_, variant, circumstances);
  };
  return open(fmt::format("delta {} {}", circumstances.follows_all_rows, fmt::join(variant, ",")), sql,
              {.hints = {.probes = stage_.rule.traits().probes && !variant.contains(delta::kWholeGroups)}});
}

delta::Variant Statements::bind(const std::string& name,
                                const std::function<std::string(delta::Builder&)>& query) {
  const auto cursor = open(name,
                           [&] {
                             delta::Builder builder(compiled_.plan(), stage_, changed_);
                             return query(builder);
                           },
                           {.hints = {.probes = stage_.rule.traits().probes}, .all_at_once = true});
  TupleDesc columns = pg::numbered_columns(cursor->columns(), {});
  auto rows = std::make_unique<pg::RowStore>(columns);
  delta::Variant tags;
  cursor->for_each_batch([&](pg::RowStore& batch) {
    batch.drain([&](TupleTableSlot* row) {
      tags.insert(DatumGetInt32(row->tts_values[columns->natts - 1]));
      rows->add(row, {});
    });
  });
  rows->publish(name);
  named_[name] = std::move(rows);
  return tags;
}

int64_t Statements::advance(const std::string& label, const std::string& name, const std::string& total,
                            const std::function<void(delta::Builder&)>& write) {
  pg::check_for_interrupts();
  if (weighted_ == nullptr) weighted_ = weighted_columns(compiled_, index_);
  auto round = std::make_unique<pg::RowStore>(weighted_);
  if (!named_.contains(total)) named_[total] = std::make_unique<pg::RowStore>(weighted_);
  open(name + " " + label,
       [&] {
         delta::Builder builder(compiled_.plan(), stage_, changed_);
         write(builder);
         return builder.sorted();
       },
       {})
      ->net([&](std::span<Netter::Version> versions) {
        for (const Netter::Version& version : versions) {
          for (pg::RowStore* rows : {round.get(), named_[total].get()})
            rows->add(version.row, {weight_datum(version.weight)});
        }
      });
  round->publish(name);
  named_[total]->publish(total);
  return (named_[name] = std::move(round))->size();
}

int64_t Statements::stored_rows() const {
  const pg::OpenRelation table(compiled_.storage.tables[index_], AccessShareLock);
  return static_cast<int64_t>(
      std::max<double>(table->rd_rel->reltuples, PG(RelationGetNumberOfBlocks(table.get()))));
}

}  // namespace pg_trickle::refresh
