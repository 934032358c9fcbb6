# shellcheck shell=bash
# What the other scripts share: moving to the project's root, and installing what is missing.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Outside the checkout, since under root the servers run as a user who may not be able to enter it.
tools=/var/tmp/lockstep-tools-$(id -u)
mkdir -p "$tools"
[ -O "$tools" ] || { echo "$tools belongs to another user" >&2; exit 1; }

has() { command -v "$1" >/dev/null; }

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

# Installs those of the Debian packages that are missing.
apt_install() {
  local missing=()
  has apt-get || { echo "Please install these, as your system calls them: $*" >&2; exit 1; }
  for package in "$@"; do
    dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null | grep -qx installed || missing+=("$package")
  done
  [ ${#missing[@]} = 0 ] && return
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# Installs a conda-forge package into a folder of its own under $tools.
conda_install() {
  [ -e "$tools/$1/installed" ] && return
  micromamba create --yes --quiet --prefix "$tools/$1" --override-channels --channel conda-forge "$2"
  touch "$tools/$1/installed"
}

need_build_tools() {
  has cargo || { echo "Please install Rust first: https://rustup.rs" >&2; exit 1; }
  has cc || apt_install build-essential
}

need_postgresql() {
  [ -n "${PG_BIN:-}" ] || has initdb || compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || apt_install postgresql
}
