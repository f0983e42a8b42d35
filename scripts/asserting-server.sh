#!/usr/bin/env bash
# Prints the bin directory of a server that checks its own assertions, building it first if needed from the
# source package of the system's PostgreSQL.
#
#   scripts/asserting-server.sh MAJOR_VERSION
set -euo pipefail
umask 022

major=$1
prefix=$("$(dirname "$0")/tools-directory.sh")/postgresql-$major-asserting

# With lists of its own, so that the system's need not name any source packages.
fetch_source() {
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=- \
    -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/cache" -o APT::Sandbox::User="$(id -un)")
  mkdir -p lists/partial cache
  # shellcheck disable=SC2016
  apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)' 'Identifier: Packages' 'Origin: Debian' |
    sort -u >sources.list
  "${apt[@]}" update
  "${apt[@]}" source --download-only "postgresql-$major"
}

if [[ ! -f $prefix/complete ]]; then
  echo "Building PostgreSQL $major with assertions into $prefix" >&2
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  (
    cd "$work"
    unset MAKEFLAGS MAKELEVEL
    fetch_source
    # Without Debian's patches, which would make it look in the system's directories.
    mkdir upstream && tar -xf postgresql-*.orig.tar.bz2 --strip-components=1 -C upstream && cd upstream
    ./configure --quiet --prefix="$prefix" --enable-cassert --with-icu --with-lz4 --with-libxml --without-readline \
      CFLAGS='-O1 -g1'
    make --silent --jobs="$(nproc)" install-world-bin
  ) >"$work/log" 2>&1 || { tail -30 "$work/log" >&2 && exit 1; }
  touch "$prefix/complete"
fi
echo "$prefix/bin"
