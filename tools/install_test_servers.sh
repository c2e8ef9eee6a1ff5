#!/bin/sh
# Installs PostgreSQL and SeaweedFS for the cluster tests, where tools/servers.py finds them.
# Programs that are already installed are skipped; micromamba gets the others from conda-forge.
set -eu

if [ "$(id -u)" = 0 ]; then
    # PostgreSQL will not run as root, and no other user can read root's home.
    prefix=/opt/egowatch-servers
else
    prefix=${XDG_CACHE_HOME:-$HOME/.cache}/egowatch/servers
fi
PATH=$PATH:$prefix/bin
for directory in /usr/lib/postgresql/*/bin; do PATH=$PATH:$directory; done

missing=
command -v initdb >/dev/null || missing="postgresql"
command -v weed >/dev/null || missing="$missing seaweedfs>=4.18"
[ -n "$missing" ] || exit 0

if ! command -v micromamba >/dev/null; then
    echo "install micromamba, or put PostgreSQL's initdb and SeaweedFS's weed on the PATH" >&2
    exit 1
fi
[ -d "$prefix/conda-meta" ] && action=install || action=create
# shellcheck disable=SC2086
micromamba "$action" --yes --quiet --always-copy --prefix "$prefix" --channel conda-forge $missing
