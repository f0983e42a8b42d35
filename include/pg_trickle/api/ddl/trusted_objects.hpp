// What a migration may use when it acts as a stream table's owner, who did not ask for it.
//
// Names are resolved afresh, and whoever can create a type or an overload can choose what they find. So an
// object is trusted only if the query used it before, or if its owner could act as the table's anyway.
#pragma once

#include "pg_trickle/catalog/definition.hpp"

namespace pg_trickle::api {

// Its hint is the cure.
struct Refusal : pg::Error {
  using Error::Error;
};

// Names an object of the query whose owner could not act as `role`; empty if there is none.
std::string untrusted_object_in(Query* query, Oid role);

class TrustedObjects {
 public:
  TrustedObjects() = default;
  // Before the query is released.
  explicit TrustedObjects(const catalog::Definition& definition);

  // For a type that the owner has chosen.
  void add_type(Oid type);

  // These throw a Refusal that names an object which is not trusted.
  // Analyses one SELECT, without running any such object's code.
  [[nodiscard]] Query* analyze(const std::string& text) const;
  // For what the server would use in giving the table's column this type.
  void check_retyping(AttrNumber column, Oid type) const;

 private:
  using Object = std::pair<Oid, Oid>;  // with its catalog first

  void check(Object object) const;
  void check(Query* query) const;

  Oid table_ = InvalidOid;
  std::set<Object> used_;
};

}  // namespace pg_trickle::api
