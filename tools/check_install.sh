#!/usr/bin/env bash
# Installs egowatch as a user would, and runs the demo outside the checkout from a read-only
# environment.
#   tools/check_install.sh wheel|git [PYTHON_VERSION]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
uv="$root/.venv/bin/uv"
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
cd "$temporary_directory"

if [ "$1" = wheel ]; then
  "$uv" build --quiet --wheel --out-dir dist "$root"
  package=$(echo dist/*.whl)
else
  package="git+file://$root"
fi
"$uv" venv --quiet --python "${2:-$root/.venv/bin/python}" env
"$uv" pip install --quiet --python env --constraint "$root/constraints.txt" "$package"

# File permissions do not apply to root, so mount the environment read-only in a private namespace.
XDG_CACHE_HOME="$temporary_directory/cache" unshare --map-root-user --mount bash -ec '
  mount --bind env env && mount -o remount,bind,ro env
  env/bin/egowatch demo --out run'
test -s run/alerts.jsonl
test -s run/report.html
