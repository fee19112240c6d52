# shellcheck shell=bash
# A real node, from the inside.

pause_image=sandbox.local/pause:1

# Runs twice: on the host, to make the namespaces, and then as their PID 1.
node_init() {
  if [ $$ != 1 ]; then
    enter_cgroups
    exec unshare --pid --mount-proc --mount --net --cgroup --uts --ipc --fork --kill-child \
      "$BASH" "$scripts/sandbox" _node-init "$name" 9</proc/$$/ns/net
  fi
  umask 022
  # There is no route to a proxy, and no service manager to tell.
  unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY NOTIFY_SOCKET
  echo node >/proc/sys/kernel/hostname
  mount_cgroups
  hide_host_folders
  shadow_sysctls
  mount --make-rshared /
  set_up_network
  forward_api_port
  write_node_config

  run_etcd run_on_node
  run_api run_on_node --advertise-address "$node_ip" --kubelet-preferred-address-types InternalIP
  run_on_node containerd --config containerd.toml
  await_on_node test -S /run/containerd/containerd.sock
  image_archive "$pause_image" | import_image
  await_on_node ask get --raw /readyz
  run_controllers run_on_node
  run_on_node kube-scheduler --kubeconfig kubeconfig --leader-elect=false --secure-port 0
  run_on_node kubelet --config kubelet.yaml --kubeconfig kubeconfig --node-ip "$node_ip" --cert-dir pki
  run_on_node kube-proxy --kubeconfig kubeconfig --cluster-cidr "$pod_range" --conntrack-max-per-core 0 --oom-score-adj 0
  run_on_node coredns -conf Corefile

  # Meanwhile bash reaps the orphans that container shims leave.
  [ -e ended ] || wait -n || true
  check_programs
}

check_programs() { [ ! -e ended ] || die_with_logs "$(head -n 1 ended) ended" "$(head -n 1 ended).log"; }

await_on_node() {
  local deadline=$((SECONDS + 170))
  until "$@" >/dev/null 2>&1; do
    check_programs
    [ "$SECONDS" -lt "$deadline" ] || die_with_logs "gave up waiting for: $*" containerd.log kube-apiserver.log
    sleep 0.1
  done
}

run_on_node() {
  {
    "$@" >"$1.log" 2>&1 || true
    echo "$1" >>ended
  } &
}

# The kubelet, containerd and the network plugins have fixed paths under these.
hide_host_folders() {
  local folder
  cd "$home" || exit
  for folder in /run /var/log /var/lib; do mount -t tmpfs -o mode=755 tmpfs "$folder"; done
  if [ ! -d "$home" ]; then
    mkdir -p "$home"
    mount --no-canonicalize --bind . "$home"
  fi
  cd "$cluster" || exit
}

# The kubelet writes these machine-wide settings at start: give it private copies.
shadow_sysctls() {
  local key
  for key in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_max{keys,bytes}; do
    [ -e "/proc/sys/$key" ] || continue
    cat "/proc/sys/$key" >"/run/sysctl.${key//\//.}"
    mount --bind "/run/sysctl.${key//\//.}" "/proc/sys/$key"
  done
}

# Both ends of the link stay inside. It is there to carry the node's address and the Services' route.
set_up_network() {
  ip link set lo up
  ip link add eth0 type veth peer name eth0-peer
  ip address add "$node_ip/24" dev eth0
  ip link set eth0-peer up
  ip link set eth0 up
  ip route add "$service_range" dev eth0
  echo 1 >/proc/sys/net/ipv4/ip_forward
}

# Listens in the host's network, open as descriptor 9, and hands each connection to a relay in the
# node's. The port is the same on both sides, so one kubeconfig serves both.
forward_api_port() {
  local port
  port=$(cat port)
  cat >relay <<SCRIPT
exec nsenter --net=/proc/1/ns/net socat -b 131072 STDIO TCP4:127.0.0.1:$port,nodelay
SCRIPT
  run_on_node nsenter --net=/proc/self/fd/9 \
    socat "TCP4-LISTEN:$port,bind=127.0.0.1,reuseaddr,nodelay,backlog=1024,fork" "EXEC:sh relay,nofork"
  exec 9<&-
}

write_node_config() {
  mkdir cni
  cat >cni/10-bridge.conflist <<JSON
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
  "hairpinMode": true, "ipMasq": true, "ipam": {"type": "host-local", "subnet": "$pod_range"}}]}
JSON
  cat >containerd.toml <<TOML
version = 2
root = "$cluster/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$pause_image"
restrict_oom_score_adj = true
disable_hugetlb_controller = true
disable_apparmor = true
cni = { bin_dir = "$(cni_folder)", conf_dir = "$cluster/cni" }
[plugins."io.containerd.internal.v1.opt"]
path = "$cluster/opt"
TOML
  # The kubelet's port is open to all, but only inside. Images are never collected: none can be pulled again.
  cat >kubelet.yaml <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
address: $node_ip
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
oomScoreAdj: 0
maxPods: 250
clusterDNS: [$node_ip]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: "$cluster/volume-plugins"
evictionHard: {nodefs.available: 0%, imagefs.available: 0%}
imageGCHighThresholdPercent: 100
YAML
  cat >Corefile <<COREFILE
.:53 {
  kubernetes cluster.local {
    kubeconfig kubeconfig sandbox-$name
  }
}
COREFILE
}
