# shellcheck shell=bash
# A real node, seen from the host. It has its own PID, mount, network, cgroup, IPC and UTS
# namespaces, so the host's sysctls, firewall and mounts stay as they were, and ending one process
# ends it all. No link or route joins it to the host: its one door is the API's port on 127.0.0.1.

# These addresses exist only inside, so every sandbox can use the same.
node_ip=10.213.0.2
pod_range=10.244.0.0/22

node_is_possible() {
  local why missing
  if [ "$(uname -s)" != Linux ] || [ "$(id -u)" != 0 ]; then
    why="it needs root on Linux"
  elif ! unshare --pid --mount-proc --net --cgroup --fork true 2>/dev/null; then
    why="namespaces are not allowed here, as in an unprivileged container"
  elif missing=$(missing_controllers) && [ -n "$missing" ]; then
    why="a new cgroup would lack these controllers:$missing"
  else
    return 0
  fi
  say "skipping node mode: $why"
  return 1
}

node_up() {
  install_node
  say "starting $name with a real node"
  prepare_control_plane ",IP:$node_ip,IP:${service_range%.*}.1,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local"
  TOWPATH_SANDBOX_HOME=$home spawn "$cluster" node "$BASH" "$scripts/sandbox" _node-init "$name"
  await "$cluster" "the namespaces" init_pid
  record_pid "$cluster/init" "$(init_pid)"
  await_api
  await_controllers
  await "$cluster" "the node" node_is_ready
  await "$cluster" "DNS" dns_answers
  load_node_image "$base_image"
}

# The host's pid for the node's PID 1: the only child of unshare.
init_pid() {
  local parent
  parent=$(live_pid "$cluster/node.pid") && [ "$(cat "/proc/$parent/comm")" = unshare ] &&
    { grep -ls "^PPid:[[:space:]]*$parent\$" /proc/[0-9]*/status || true; } | cut -d / -f 3 | grep .
}

node_is_ready() {
  ask wait --for condition=Ready --timeout 1s node/node && [ -z "$(ask get node node -o 'jsonpath={.spec.taints}')" ]
}

dns_answers() (
  on_own_node timeout 2 "$(static_busybox)" nslookup -type=a kubernetes.default.svc.cluster.local "$node_ip"
)

on_own_node() {
  local pid
  pid=$(live_pid "$cluster/init") || die "the node of $name has stopped; see $cluster/node.log"
  nsenter --target "$pid" --pid --mount --net --cgroup --ipc --uts --wd="$PWD" -- "$@"
}

# PID 1 ends only after all the others in its namespace, so waiting for it waits for them.
stop_node() { stop "$cluster/init"; }
