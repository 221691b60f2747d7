# shellcheck shell=bash disable=SC2034
# Shared by the scripts in this folder, which source it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Tools and Windows environments live outside the checkout, so that clones and worktrees share them.
cache=${SUREFOOT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/surefoot}

say() { echo "${0##*/}: $*" >&2; }
die() { say "$@"; exit 1; }
have() { command -v "$1" >/dev/null; }

# locked NAME COMMAND...: runs COMMAND while no other caller holds NAME. COMMAND does not inherit
# the lock, or a daemon that it starts (Wine's server, for one) would hold it for good.
locked() {
  local lock=$cache/locks/$1
  shift
  mkdir -p "${lock%/*}"
  (
    if have flock; then flock 9; fi
    ("$@") 9>&-
  ) 9>"$lock"
}

# once FOLDER FUNCTION: has FUNCTION make FOLDER, unless that was done before. A folder left by an
# interrupted attempt is made again. The output is shown only on failure.
once() {
  [[ -e $1/.ready ]] || locked "${1##*/}" _make "$@"
}

_make() {
  local folder=$1 log=$1.log status
  [[ ! -e $folder/.ready ]] || return 0 # made by whoever had the lock before us
  say "setting up $folder"
  rm -rf "$folder"
  mkdir -p "${folder%/*}"
  # Not written as `if ...` or `... ||`, since bash ignores `set -e` inside a condition.
  set +e
  (set -e; "$2" "$folder"; touch "$folder/.ready") >"$log" 2>&1 </dev/null
  status=$?
  set -e
  if ((status)); then
    tail -n 40 "$log" >&2
    die "could not set up $folder; the whole log is $log"
  fi
}

_make_uv() {
  python3 -m venv "$1"
  "$1/bin/python" -m pip install uv
}

uv() {
  once "$cache/uv" _make_uv
  "$cache/uv/bin/uv" "$@"
}

# conda_create FOLDER ARGS...: makes FOLDER from conda-forge's packages.
conda_create() {
  local folder=$1
  shift
  locked conda micromamba create --yes --quiet --prefix "$folder" \
    --override-channels --channel conda-forge "$@"
}

# Prints the path of Wine's 64-bit loader. Debian's `wine` is a wrapper that asks for the 32-bit one.
find_wine() {
  command -v /usr/lib/wine/wine64 || command -v wine64 || command -v wine
}

can_install_system_packages() { [[ $EUID == 0 ]] && have apt-get; }
have_wine() { find_wine >/dev/null && have x86_64-w64-mingw32-ld; }

# Prints why Windows Python cannot run on this machine, or nothing if it can.
wine_obstacle() {
  if [[ $(uname -sm) != "Linux x86_64" ]]; then
    echo "Windows Python is run under Wine on x86-64 Linux only"
  elif ! have micromamba; then
    echo "micromamba, which fetches Windows Python, is not on PATH"
  elif ! have_wine && ! can_install_system_packages; then
    echo "Wine or MinGW's linker is missing (on Debian: sudo scripts/install-system-packages)"
  fi
}
