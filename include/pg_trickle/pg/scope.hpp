// Server state that lasts as long as a C++ scope. While an exception unwinds, most of it is left to the
// (sub-)transaction abort that follows, which is the only safe way to release it.
#pragma once

#include "pg_trickle/pg/error.hpp"

namespace pg_trickle::pg {

// A SQL value; std::nullopt is NULL.
using Value = std::optional<Datum>;

class Scope {
 public:
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 protected:
  Scope() = default;
  ~Scope() = default;
  [[nodiscard]] bool unwinding() const { return std::uncaught_exceptions() > exceptions_; }

 private:
  int exceptions_ = std::uncaught_exceptions();
};

// A child of the current memory context.
class Arena : Scope {
 public:
  Arena() : context_(PG(AllocSetContextCreate(CurrentMemoryContext, "pg_trickle", ALLOCSET_DEFAULT_SIZES))) {}
  ~Arena() {
    if (!unwinding()) MemoryContextDelete(context_);
  }
  [[nodiscard]] MemoryContext get() const { return context_; }
  void reset() { MemoryContextReset(context_); }

 private:
  MemoryContext context_;
};

class AllocateIn : Scope {
 public:
  explicit AllocateIn(MemoryContext context) : previous_(MemoryContextSwitchTo(context)) {}
  ~AllocateIn() { MemoryContextSwitchTo(previous_); }

 private:
  MemoryContext previous_;
};

// Closing keeps the lock.
class OpenRelation : Scope {
 public:
  OpenRelation(Oid relid, LOCKMODE mode) : relation_(PG(relation_open(relid, mode))) {}
  ~OpenRelation() {
    if (!unwinding()) relation_close(relation_, NoLock);
  }
  [[nodiscard]] Relation get() const { return relation_; }
  Relation operator->() const { return relation_; }

 private:
  Relation relation_;
};

// Makes a copy of `snapshot` the active one.
class UseSnapshot : Scope {
 public:
  explicit UseSnapshot(Snapshot snapshot) { PG(PushCopiedSnapshot(snapshot)); }
  ~UseSnapshot() {
    if (!unwinding()) PopActiveSnapshot();
  }
};

// For a worker. If `body` throws, the caller must abort the transaction.
inline void in_transaction(const std::function<void()>& body) {
  const AllocateIn back_afterwards(CurrentMemoryContext);
  SetCurrentStatementStartTimestamp();
  PG(StartTransactionCommand());
  {
    const UseSnapshot snapshot(PG(GetTransactionSnapshot()));
    body();
  }
  PG(CommitTransactionCommand());
}

// Settings changed through set() return to their old values at the end of the scope. It needs no privilege.
class LocalSettings : Scope {
 public:
  LocalSettings() = default;
  ~LocalSettings() {
    if (!unwinding()) AtEOXact_GUC(false, level_);
  }
  const LocalSettings& set(const char* name, const std::string& value) const {
    PG(set_config_option(name, value.c_str(), PGC_SUSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false));
    return *this;
  }

 private:
  int level_ = NewGUCNestLevel();
};

// While it lasts, users' functions are watched as they run for `role`. See confinement.hpp.
class Confinement : Scope {
 public:
  explicit Confinement(Oid role);
  ~Confinement() noexcept(false);  // NOLINT(bugprone-exception-escape)
};

// Acts as `role` in a security-restricted operation, by default with only pg_catalog on the search path.
class RunAs : Scope {
 public:
  explicit RunAs(Oid role, const std::string& search_path = "pg_catalog, pg_temp") : confinement_(role) {
    GetUserIdAndSecContext(&user_, &flags_);
    SetUserIdAndSecContext(role, flags_ | SECURITY_LOCAL_USERID_CHANGE | SECURITY_RESTRICTED_OPERATION);
    settings_.set("search_path", search_path);
  }
  ~RunAs() { SetUserIdAndSecContext(user_, flags_); }

 private:
  Confinement confinement_;
  LocalSettings settings_;
  Oid user_ = InvalidOid;
  int flags_ = 0;
};

// One row of a system cache; false when there is none.
template <class Form>
class CatalogRow : Scope {
 public:
  CatalogRow(int cache, Oid key) : cache_(cache), tuple_(PG(SearchSysCache1(cache, ObjectIdGetDatum(key)))) {}
  ~CatalogRow() {
    if (tuple_ != nullptr && !unwinding()) ReleaseSysCache(tuple_);
  }
  explicit operator bool() const { return tuple_ != nullptr; }
  const Form* operator->() const { return reinterpret_cast<const Form*>(GETSTRUCT(tuple_)); }
  [[nodiscard]] HeapTuple tuple() const { return tuple_; }
  // For a column that the form lacks.
  [[nodiscard]] Value field(AttrNumber number) const {
    bool null = false;
    const Datum value = PG(SysCacheGetAttr(cache_, tuple_, number, &null));
    return null ? Value() : value;
  }
  // Changes whenever the row does.
  [[nodiscard]] TransactionId version() const { return HeapTupleHeaderGetRawXmin(tuple_->t_data); }

 private:
  int cache_;
  HeapTuple tuple_;
};

}  // namespace pg_trickle::pg
