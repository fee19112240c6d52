# shellcheck shell=bash
# What demo, test and bench share: the build, and sandboxes that end with the script.

root=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
sandbox=$root/scripts/sandbox
sandboxes=""
cargo_features=""

fail() {
  printf '%s: %s\n' "$(basename "$0")" "$*" >&2
  exit 1
}

# try_to_install PACKAGE...: it does nothing but as root on Debian and its kin.
try_to_install() {
  [[ $(id -u) = 0 ]] && command -v apt-get >/dev/null || return 0
  apt-get update -qq >&2
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >&2
}

prepare_build() {
  command -v cargo >/dev/null || PATH=$HOME/.cargo/bin:$PATH
  command -v cargo >/dev/null || fail "Rust is missing; install it from https://rustup.rs and run this again"
  command -v cc >/dev/null || try_to_install build-essential pkg-config libssl-dev
  command -v cc >/dev/null || fail "a C compiler is missing; install build-essential, or Xcode's command line tools"
  pkg-config --exists openssl 2>/dev/null || cargo_features=vendored-openssl
}

has_chromium() { [ -n "${TOWPATH_CHROMIUM:-}" ] || command -v chromium || command -v chromium-browser || command -v google-chrome; }

# Chromium, and the Node packages that drive it. The product needs neither.
prepare_browser() {
  local folder=$root/tests/browser
  has_chromium >/dev/null || try_to_install chromium fonts-inter fonts-dejavu-core
  has_chromium >/dev/null || fail "Chromium is missing; install it, or name it in TOWPATH_CHROMIUM"
  command -v npm >/dev/null || try_to_install nodejs npm
  command -v npm >/dev/null || fail "Node.js is missing; install it from https://nodejs.org and run this again"
  [ "$folder/node_modules/.package-lock.json" -nt "$folder/package-lock.json" ] ||
    npm --prefix "$folder" ci --ignore-scripts --no-audit --no-fund >&2
}

# cargo_here COMMAND ARGUMENTS...
cargo_here() { (cd "$root" && cargo "$1" --locked --features "$cargo_features" "${@:2}"); }

# Builds towpath-start alone and static, since it runs in any image, and prints its path.
build_start() {
  local target
  target=$(cd "$root" && rustc --print host-tuple)
  RUSTFLAGS='-C target-feature=+crt-static' cargo_features='' \
    cargo_here build --profile start --package towpath-start --example standalone --target "$target" >&2 || return
  (cd "$root" && realpath "${CARGO_TARGET_DIR:-target}/$target/start/examples/standalone")
}

# use_sandbox COMMAND NAME [FLAG]: runs it, and takes on the environment that it prints.
use_sandbox() {
  local exports
  sandboxes="$2 $sandboxes"
  exports=$("$sandbox" "$@")
  eval "$exports"
}

stop_sandboxes() {
  local name
  for name in $sandboxes; do "$sandbox" down "$name" || true; done
}

# at_exit COMMAND: also after Ctrl-C, and a second one does not cut it short.
at_exit() {
  # shellcheck disable=SC2064 # $1 is this function's
  trap "trap '' INT TERM HUP; $1" EXIT
  trap 'exit 130' INT
  trap 'exit 143' TERM HUP
}

can_build_runner_image() { [ "$(uname -s)" = Linux ] && [ -n "${TF_CLI_CONFIG_FILE:-}" ]; }

# load_runner_image SANDBOX: with the debug build in it.
load_runner_image() (
  cd "$root" || exit
  scratch=$(mktemp -d)
  # shellcheck disable=SC2016 # expanded at the exit
  at_exit 'rm -rf "$scratch"'
  scripts/image "$scratch/runner.tar" --binary "${CARGO_TARGET_DIR:-target}/debug/towpath" \
    --providers "$(dirname "$TF_CLI_CONFIG_FILE")/providers"
  "$sandbox" load "$1" "$scratch/runner.tar"
)
