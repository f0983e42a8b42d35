// What a stream table's owner agreed to by defining or repairing it.
//
// The query runs with its owner's privileges, and so do the views, policies and domains that it meets. Their
// owners can change them at any time. So one that would give a new role the use of those privileges is
// refused.
#pragma once

#include "pg_trickle/analyze/usage.hpp"
#include "pg_trickle/catalog/definition.hpp"

namespace pg_trickle::refresh {

struct Consent {
  // Whoever owns one of these is accepted, so that the consent follows a change of owner.
  std::set<analyze::OwnedObject> authored{};
  std::set<Oid> forced{};  // the tables of which it keeps only what forced row security shows
  std::set<Oid> opened{};  // the tables that its functions have been seen to read
  bool operator==(const Consent&) const = default;
};

// A ledger has it by OID, and so follows renames. The definition has a copy by name, which serves after a
// restore. A table from before 0.89.0 has neither, until its next refresh takes things as they are.
std::optional<Consent> find_consent(const catalog::Definition& definition);
// These two need the table's Refresh lock.
void save_consent(Oid table, Consent consent);
Consent accept_authors(const catalog::Definition& definition);

// Brings the copies up to date after an object was renamed. A table that is being refreshed does so itself.
void follow_renaming();

// Throws if there is an author that the owner has not accepted. Its locks keep a new one from appearing.
void require_accepted_authors(const catalog::Definition& definition);

std::string search_path_of(const catalog::Definition& definition);
std::shared_ptr<const analyze::Usage> usage_of(const catalog::Definition& definition);

}  // namespace pg_trickle::refresh
