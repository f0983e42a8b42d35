#include "pg_trickle/pg/error.hpp"

namespace pg_trickle::pg {
namespace {

// An error outlives the transaction that it aborts, so it gets a context of its own.
std::shared_ptr<ErrorData> own(const std::function<ErrorData*()>& make) {
  MemoryContext home = AllocSetContextCreate(TopMemoryContext, "pg_trickle error", ALLOCSET_SMALL_SIZES);
  MemoryContext previous = MemoryContextSwitchTo(home);
  ErrorData* data = make();
  MemoryContextSwitchTo(previous);
  return {data, [home](ErrorData* /*data*/) { MemoryContextDelete(home); }};
}

char* copy_unless_empty(const std::string& text) { return text.empty() ? nullptr : pstrdup(text.c_str()); }

ErrorData* make_error_data(int level, int sqlstate, const std::string& message, const std::string& detail,
                           const std::string& hint) {
  auto* data = static_cast<ErrorData*>(palloc0(sizeof(ErrorData)));
  data->elevel = level;
  data->sqlerrcode = sqlstate;
  data->message = pstrdup(message.c_str());
  data->detail = copy_unless_empty(detail);
  data->hint = copy_unless_empty(hint);
  data->filename = "pg_trickle";
  data->funcname = "pg_trickle";
  return data;
}

ErrorData* copy_error_data(const ErrorData& original) {
  auto* copy = static_cast<ErrorData*>(palloc(sizeof(ErrorData)));
  *copy = original;
  for (char** text : {&copy->message, &copy->detail, &copy->detail_log, &copy->hint, &copy->context,
                      &copy->backtrace, &copy->schema_name, &copy->table_name, &copy->column_name,
                      &copy->datatype_name, &copy->constraint_name, &copy->internalquery}) {
    if (*text != nullptr) *text = pstrdup(*text);
  }
  // The server keeps these pointers without copying, past the end of the current context.
  static std::array<char, NAMEDATALEN> file;
  static std::array<char, NAMEDATALEN> function;
  strlcpy(file.data(), original.filename != nullptr ? original.filename : "", file.size());
  strlcpy(function.data(), original.funcname != nullptr ? original.funcname : "", function.size());
  copy->filename = file.data();
  copy->funcname = function.data();
  copy->domain = copy->context_domain = copy->message_id = nullptr;
  return copy;
}

}  // namespace

Error::Error(int sqlstate, const std::string& message, const std::string& detail, const std::string& hint)
    : data_(own([&] { return make_error_data(ERROR, sqlstate, message, detail, hint); })) {}

Error Error::take_current(MemoryContext resume_in) {
  MemoryContextSwitchTo(resume_in);
  Error error;
  error.data_ = own(CopyErrorData);
  FlushErrorState();
  return error;
}

ErrorData* current_exception_as_error() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return copy_error_data(*error.data());
  } catch (const std::bad_alloc&) {
    return make_error_data(ERROR, ERRCODE_OUT_OF_MEMORY, "out of memory", {}, {});
  } catch (const std::exception& error) {
    return make_error_data(ERROR, ERRCODE_INTERNAL_ERROR, error.what(), {}, {});
  }
}

void raise(ErrorData* error) {
  // An error that came from the server has been through its context callbacks already.
  if (error->output_to_client || error->output_to_server) ReThrowError(error);
  ThrowErrorData(error);
  pg_unreachable();
}

void notice(const std::string& message, const std::string& detail, const std::string& hint) {
  PG(ThrowErrorData(make_error_data(NOTICE, ERRCODE_SUCCESSFUL_COMPLETION, message, detail, hint)));
}

void warn(const std::string& message, const std::string& detail, const std::string& hint) {
  PG(ThrowErrorData(make_error_data(WARNING, ERRCODE_WARNING, message, detail, hint)));
}

void log(const std::string& message) {
  call([&] { elog(LOG, "%s", message.c_str()); });
}

void check_for_interrupts() {
  if (INTERRUPTS_PENDING_CONDITION()) PG(ProcessInterrupts());
}

bool succeeds(const std::function<void()>& body) {
  return !query_error_in([&] { IsInParallelMode() ? body() : in_subtransaction(body); });
}

void in_subtransaction(const std::function<void()>& body) {
  MemoryContext context = CurrentMemoryContext;
  ResourceOwner owner = CurrentResourceOwner;
  const auto resume = [&] {
    MemoryContextSwitchTo(context);
    CurrentResourceOwner = owner;
  };
  PG(BeginInternalSubTransaction(nullptr));
  MemoryContextSwitchTo(context);
  try {
    body();
    PG(ReleaseCurrentSubTransaction());
  } catch (...) {
    PG(RollbackAndReleaseCurrentSubTransaction());
    resume();
    throw;
  }
  resume();
}

bool is_query_error(const Error& error) {
  // No sub-transaction can begin there, and so none has been rolled back.
  if (IsInParallelMode()) return false;
  const int category = ERRCODE_TO_CATEGORY(error.sqlstate());
  return category != ERRCODE_OPERATOR_INTERVENTION && category != ERRCODE_TRANSACTION_ROLLBACK &&
         category != ERRCODE_INSUFFICIENT_RESOURCES && category != ERRCODE_SYSTEM_ERROR &&
         error.sqlstate() != ERRCODE_LOCK_NOT_AVAILABLE;
}

std::optional<Error> query_error_in(const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    if (!is_query_error(error)) throw;
    return error;
  }
  return std::nullopt;
}

bool subtransaction_fits() {
  // Leaves the caller some of the cache for savepoints of its own.
  constexpr int kSubtransactionsUsed = PGPROC_MAX_CACHED_SUBXIDS / 2;
  return MyProc->subxidStatus.count < kSubtransactionsUsed && !MyProc->subxidStatus.overflowed;
}

}  // namespace pg_trickle::pg
