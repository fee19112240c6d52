# shellcheck shell=bash
# Loopback ports. A link in ports/ reserves one, even while nothing listens on it.

port_in_use() {
  if [ -r /proc/net/tcp ]; then
    grep -qs "^ *[0-9]*: [0-9A-F]*:$(printf %04X "$1") " /proc/net/tcp /proc/net/tcp6
  else
    netstat -an | grep "[.:]$1 " >/dev/null
  fi
}

# Prints a port, reserved for a folder. The range is below those that kernels give to clients.
reserve_port() {
  local port try
  for ((try = 0; try < 200; try++)); do
    port=$((20000 + (RANDOM + $$) % 10000))
    if ! port_in_use "$port" && ln -sn "$1" "$home/ports/$port" 2>/dev/null; then
      echo "$port"
      return
    fi
  done
  die "found no free port"
}

release_ports() {
  local link
  for link in "$home"/ports/*; do
    [ "$(readlink "$link")" != "$1" ] || rm -f "$link"
  done
}
