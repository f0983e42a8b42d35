#include "pg_trickle/refresh/plans.hpp"

#include <bit>

#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/pg/confinement.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/refresh/consent.hpp"
#include "pg_trickle/refresh/context.hpp"

namespace pg_trickle::refresh {
namespace {

// Sorts gain little from more, and a refresh's memory then stays the same from a small delta to any other.
constexpr int64 kMaxWorkMemKb = 6144;

constexpr int64 kLargePlanBytes = int64{256} * 1024;
// For how many rounds an unused statement is remembered.
constexpr int64 kRoundsIfLarge = 12;
constexpr int64 kRoundsIfSmall = 256;

int64 bytes_of(SPIPlanPtr plan) {
  int64 total = 0;
  for (const CachedPlanSource* source :
       pg::items<CachedPlanSource>(plan != nullptr ? SPI_plan_get_plan_sources(plan) : NIL)) {
    total += static_cast<int64>(MemoryContextMemAllocated(source->context, true));
    if (source->gplan != nullptr)
      total += static_cast<int64>(MemoryContextMemAllocated(source->gplan->context, true));
  }
  return total;
}

// The query's view is granted to nobody. A statement of ours that selects its columns may read it, and the
// tables under it are still checked as the current user.
void admit_to_query_view(ParseState* parser, void* view) {
  parser->p_ref_hook_state = view;
  parser->p_post_columnref_hook = [](ParseState* state, ColumnRef* /*reference*/, Node* /*found*/) -> Node* {
    for (int i = 0; i < list_length(state->p_rtable); ++i) {
      RangeTblEntry* entry = list_nth_node(RangeTblEntry, state->p_rtable, i);
      if (entry->rtekind == RTE_RELATION &&
          entry->relid == reinterpret_cast<uintptr_t>(state->p_ref_hook_state))
        pg::compat::check_as(state, entry, pg::store_owner());
    }
    return nullptr;
  };
  parser->p_paramref_hook = [](ParseState* state, ParamRef* reference) -> Node* {
    const ParamListInfo* parameters = InContext::find(&Context::parameters);
    if (parameters == nullptr) return nullptr;
    ParseState lender = *state;
    (*parameters)->parserSetup(&lender, *parameters);
    return lender.p_paramref_hook(&lender, reference);
  };
}

}  // namespace

AsOwner::AsOwner(const catalog::Definition& definition)
    : session_(pg::relation_owner(definition.table)), owner_(pg::relation_owner(definition.table)) {
  catalog::apply_pinned_settings(definition, settings_);
  const auto usage = usage_of(definition);
  pg::set_chosen_functions({usage, &usage->functions});
  // Functions are watched only in this process.
  if (usage->has_sql_code) settings_.set("max_parallel_workers_per_gather", "0");
  const int64 work_mem_kb = pg::limit_bytes(pg::Component::DeltaPipeline) / pg::kSortsAtOnce / 1024;
  settings_.set("work_mem", std::to_string(std::clamp<int64>(work_mem_kb, 64, kMaxWorkMemKb)))
      .set("jit", "off")
      .set("random_page_cost", "1.1")
      // The planner would call the functions in a source's constraints. Partitions are pruned without it.
      .set("constraint_exclusion", "off")
      // A delta must be able to come first in a join, wherever the query put its table.
      .set("join_collapse_limit", "64")
      .set("from_collapse_limit", "64");
}

SPIPlanPtr Plans::once(const std::string& sql, int options) const {
  Assert(InSecurityRestrictedOperation());
  return PG(SPI_prepare_params(sql.c_str(), admit_to_query_view,
                               reinterpret_cast<void*>(uintptr_t{query_view_}), options));
}

SPIPlanPtr Plans::saved(const std::string& key, const std::function<std::string()>& sql) {
  // A fold's plans see stages through overlays.
  Saved& saved = saved_[InContext::find(&Context::fold) != nullptr ? "read " + key : key];
  saved.recurs = saved.recurs || (saved.used_in >= 0 && saved.used_in < round_);
  saved.used_in = round_;
  used_ = true;
  if (!saved.plan) {
    SPIPlanPtr prepared = once(sql());
    PG(SPI_keepplan(prepared));
    saved.plan.reset(prepared);
  }
  return saved.plan.get();
}

int Plans::magnitude(const std::string& name, int64 size) {
  const auto exact = [](int64 of) {
    return static_cast<int>(std::bit_width(static_cast<uint64>(of)) + 2) / 3;
  };
  int& last = magnitudes_.try_emplace(name, exact(size)).first->second;
  if (size <= 1 || last < exact(size / 2) || last > exact(size * 2)) last = exact(size);
  return last;
}

void Plans::sweep() {
  if (!std::exchange(used_, false)) return;
  for (auto entry = saved_.begin(); entry != saved_.end();) {
    Saved& saved = entry->second;
    const int64 idle = round_ - saved.used_in;
    const bool large = !saved.plan || bytes_of(saved.plan.get()) >= kLargePlanBytes;
    if (large && idle > 0 && !saved.recurs) saved.plan.reset();
    entry = idle > (large ? kRoundsIfLarge : kRoundsIfSmall) ? saved_.erase(entry) : std::next(entry);
  }
  ++round_;
}

int64 Plans::bytes() const {
  int64 total = 0;
  for (const auto& entry : saved_) total += bytes_of(entry.second.plan.get());
  return total;
}

}  // namespace pg_trickle::refresh
