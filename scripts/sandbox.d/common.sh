# shellcheck shell=bash
# Messages and control flow.

say() { printf 'sandbox: %s\n' "$*" >&2; }

die() {
  say "$@"
  exit 1
}

have() { command -v "$1" >/dev/null 2>&1; }

print_export() { printf 'export %s=%q\n' "$1" "$2"; }

# Runs a function that may fail, and sets $failed. `if function` would switch `set -e` off inside it.
attempt() {
  set +e
  (
    set -e
    "$@"
  )
  failed=$?
  set -e
}

# within SECONDS COMMAND...: macOS has no timeout(1).
within() {
  local deadline=$((SECONDS + $1)) pid
  shift
  "$@" </dev/null &
  pid=$!
  while kill -0 "$pid" 2>/dev/null && [ "$SECONDS" -lt "$deadline" ]; do sleep 0.1; done
  kill -9 "$pid" 2>/dev/null || true
  wait "$pid" 2>/dev/null
}

# retry SECONDS COMMAND...: fails if the command has not succeeded by then.
retry() {
  local deadline=$((SECONDS + $1))
  shift
  until "$@" >/dev/null 2>&1; do
    [ "$SECONDS" -lt "$deadline" ] || return 1
    sleep 0.1
  done
}

# shellcheck disable=SC2064 # $1 is this function's
on_interrupt() {
  trap "$1; exit 130" INT
  trap "$1; exit 143" TERM HUP
}
