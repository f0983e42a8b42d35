#include "pg_trickle/refresh/stored_rows.hpp"

#include "pg_trickle/refresh/freshness.hpp"
#include "pg_trickle/refresh/refresh.hpp"

namespace pg_trickle::refresh {

StoredRows::StoredRows(Oid table, std::set<Oid> sources)
    : table_(table), sources_(std::move(sources)), outer_(std::exchange(innermost, this)) {}

StoredRows::~StoredRows() { innermost = outer_; }

bool StoredRows::include(Oid table) {
  return innermost != nullptr && (innermost->sources_.contains(table) || is_in_hand(table));
}

bool StoredRows::is_in_hand(Oid table) {
  const StoredRows* scope = innermost;
  while (scope != nullptr && scope->table_ != table) scope = scope->outer_;
  return scope != nullptr;
}

std::set<Oid> sources_followed(const Compiled& compiled) {
  std::set<Oid> tables;
  for (const delta::Stage& stage : compiled.plan().stages) {
    for (const delta::Input input : stage.inputs) {
      if (input.kind == delta::Input::Source && stage.rule.traits().has_deltas)
        tables.insert(compiled.analysis.sources[input.index].relid);
    }
  }
  return tables;
}

bool is_left_behind(Oid table, Oid owner) {
  const auto definition = catalog::find_definition(table);
  if (!definition || definition->mode != catalog::Mode::Immediate) return false;
  if (!is_refreshed_for(definition, owner)) return !freshness(*definition).pending.empty();
  return std::ranges::any_of(catalog::upstream_tables(*definition),
                             [&](Oid upstream) { return is_left_behind(upstream, owner); });
}

}  // namespace pg_trickle::refresh
