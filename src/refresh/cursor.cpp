#include "pg_trickle/refresh/cursor.hpp"

#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/pg/compat.hpp"
#include "pg_trickle/pg/settings.hpp"
#include "pg_trickle/refresh/costs.hpp"

extern "C" {
#include <executor/tstoreReceiver.h>
#include <tcop/pquery.h>
}

namespace pg_trickle::refresh {

Cursor::Cursor(const std::function<SPIPlanPtr()>& prepare, delta::Layout layout, const Options& options)
    : on_failure(options.on_failure), layout_(layout) {
  ResourceOwner outer = CurTransactionResourceOwner;
  guarded([&] {
    leave_untimed([&] {
      SPIPlanPtr statement = prepare();
      const OwnStatement planning(options.hints);
      portal_ = PG(SPI_cursor_open(nullptr, statement, nullptr, nullptr, true));
    });
    // The store's file must outlive the sub-transaction.
    ResourceOwner inner = std::exchange(CurrentResourceOwner, outer);
    fetched_ = std::make_unique<pg::RowStore>(PG(CreateTupleDescCopy(portal_->tupDesc)));
    CurrentResourceOwner = inner;
    fetch(options.all_at_once);
  });
}

// This sub-transaction writes nothing, so it takes no id.
void Cursor::guarded(const std::function<void()>& step) const {
  try {
    IsInParallelMode() ? step() : pg::in_subtransaction(step);
  } catch (const pg::Error& error) {
    if (on_failure && pg::is_query_error(error)) on_failure(error);
    throw;
  }
}

Cursor::~Cursor() {
  if (!unwinding()) SPI_cursor_close(portal_);
}

// Into a store that spills, because how wide the rows are is not known until they come.
void Cursor::fetch(bool all) {
  pg::call([&] {
    DestReceiver* receiver = CreateDestReceiver(DestTuplestore);
    SetTuplestoreDestReceiverParams(receiver, fetched_->get(), CurrentMemoryContext, false, nullptr, nullptr);
    // Nothing can be written while parallel workers run, so they finish first.
    if (PortalGetPrimaryStmt(portal_)->parallelModeNeeded) {
      pg::compat::run_to_end(portal_, receiver);
    } else {
      PortalRunFetch(portal_, FETCH_FORWARD, all ? FETCH_ALL : pg::settings().pipeline_batch_size, receiver);
    }
    receiver->rDestroy(receiver);
  });
}

void Cursor::for_each_batch(const std::function<void(pg::RowStore&)>& visit) {
  for (;;) {
    pg::report_use(pg::Component::DeltaPipeline,
                   static_cast<int64>(MemoryContextMemAllocated(portal_->portalContext, true) +
                                      MemoryContextMemAllocated(CurrentMemoryContext, true)));
    if (fetched_->size() > 0) visit(*fetched_);
    if (portal_->atEnd) return;
    fetched_ = std::make_unique<pg::RowStore>(portal_->tupDesc);
    on_failure ? guarded([&] { fetch(); }) : fetch();
  }
}

void Cursor::net(const Netter::Sink& sink) {
  Netter netter(portal_->tupDesc, layout_, sink);
  for_each_batch([&](pg::RowStore& rows) { rows.drain([&](TupleTableSlot* row) { netter.add(row); }); });
  netter.finish();
}

void execute_into(SPIPlanPtr statement, DeltaSink& sink) {
  struct Receiver {
    DestReceiver callbacks;
    DeltaSink* sink;
  };
  const auto receive = [](TupleTableSlot* row, DestReceiver* self) {
    slot_getallattrs(row);
    Netter::Version added{row, 1, {}};
    pg::entry([&] { reinterpret_cast<Receiver*>(self)->sink->take({&added, 1}); });
    return true;
  };
  const auto nothing = [](DestReceiver*, auto...) {};
  Receiver receiver{{receive, nothing, nothing, nothing, DestTransientRel}, &sink};
  const SPIExecuteOptions options{.read_only = true, .dest = &receiver.callbacks};
  const OwnStatement planning;
  PG(SPI_execute_plan_extended(statement, &options));
  PG(SPI_freeplan(statement));
}

}  // namespace pg_trickle::refresh
