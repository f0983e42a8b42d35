#!/usr/bin/env bash
# Makes a private installation of the server that BUILD_DIR was built for, with the extension in it.
#
#   scripts/stage-server.sh BUILD_DIR DESTINATION
#
# PostgreSQL finds its files relative to its programs, so a copy of those among links to the rest is enough.
# DESTINATION/bin holds the programs to call. For root, those that own data files run as "nobody".
# If PG_TRICKLE_INSTALLED_UNDER is set, the extension is the one installed with that DESTDIR.
set -euo pipefail
umask 022

build=$1
destination=$2
bindir=$("$build/pg_config" --bindir)
pkglibdir=$("$build/pg_config" --pkglibdir)
sharedir=$("$build/pg_config" --sharedir)

mirror() {
  mkdir -p "$destination$1"
  cp --recursive --symbolic-link --no-preserve=mode "$1/." "$destination$1"
}

# conda-forge's servers do not relocate: conda writes the paths into the program, leaving padding after each.
# The copy gets its own paths in the same way. Other builds have no such padding and stay as they are.
relocate_padded_paths() {
  STAGE=$destination LIB=$pkglibdir SHARE=$sharedir perl -0777 -pi -e '
    $padding = "\0" x length $ENV{STAGE};
    s/(\Q$ENV{LIB}\E|\Q$ENV{SHARE}\E)\0$padding/$ENV{STAGE}$1\0/g' "$1"
}

mirror "$bindir"
mirror "$pkglibdir"
mirror "$sharedir"
# Installing must not write through a link into the real installation.
rm -rf "$destination$pkglibdir"/pg_trickle.so "$destination$sharedir"/{pg_trickle,extension/pg_trickle*}
if [[ -v PG_TRICKLE_INSTALLED_UNDER ]]; then
  cp "$PG_TRICKLE_INSTALLED_UNDER$pkglibdir/pg_trickle.so" "$destination$pkglibdir"
  cp "$PG_TRICKLE_INSTALLED_UNDER$sharedir"/extension/pg_trickle* "$destination$sharedir/extension"
else
  DESTDIR=$destination cmake --install "$build" >/dev/null
fi

mkdir "$destination/bin"
ln -s "$bindir"/{psql,pgbench,pg_dump,pg_dumpall,pg_restore,pg_isready,createdb,dropdb} "$destination/bin"

drop_root=
((EUID != 0)) || drop_root="setpriv --reuid=nobody --regid=$(id -g nobody) --clear-groups"
for program in postgres initdb pg_ctl pg_basebackup pg_upgrade; do
  cp --remove-destination "$bindir/$program" "$destination$bindir"
  cat >"$destination/bin/$program" <<WRAPPER
#!/bin/sh
cd "$destination/.." && exec $drop_root "$destination$bindir/$program" "\$@"
WRAPPER
  chmod +x "$destination/bin/$program"
done
relocate_padded_paths "$destination$bindir/postgres"
# For pg_upgrade, which wants the programs themselves.
ln -s "$destination$bindir" "$destination/programs"
