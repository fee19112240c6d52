# shellcheck shell=bash
# etcd, the API server and the controllers: alone on loopback, or beside a node in its namespaces.

service_range=10.96.0.0/16
# A socket in the cluster's folder, which other users cannot reach. etcd wants it named like host:port.
etcd_url=unix://etcd-client:0

control_plane_up() {
  install_control_plane
  say "starting $name as a control plane with no node: objects are stored, but Pods never start"
  prepare_control_plane
  run_etcd spawn_in_cluster
  run_loopback_api
  run_controllers spawn_in_cluster
  await_controllers
}

spawn_in_cluster() { spawn "$cluster" "$1" "$@"; }

# prepare_control_plane [,MORE_CERTIFICATE_NAMES]
prepare_control_plane() {
  local token
  token=$(openssl rand -hex 16)
  reserve_port "$cluster" >"$cluster/port"
  make_certificates "$cluster" "${1:-}"
  openssl genrsa -out "$cluster/accounts.key" 2048 2>/dev/null
  echo "$token,admin,admin,system:masters" >"$cluster/tokens.csv"
  write_kubeconfig "https://127.0.0.1:$(cat "$cluster/port")" "$token"
}

# Each run_ function takes the function that starts a program in the cluster's folder.

run_etcd() {
  # --unsafe-no-fsync: a power cut may corrupt the data, which is disposable, and writes are far faster.
  "$1" etcd --data-dir etcd --unsafe-no-fsync --quota-backend-bytes 8589934592 \
    --listen-client-urls "$etcd_url" --advertise-client-urls "$etcd_url" \
    --listen-peer-urls unix://etcd-peer:0 --initial-advertise-peer-urls unix://etcd-peer:0 \
    --initial-cluster default=unix://etcd-peer:0
}

run_api() {
  # --enable-aggregator-routing: a webhook is called at its Pods, never at a Service address that
  # the host would send down its default route.
  "$1" kube-apiserver --etcd-servers "$etcd_url" --secure-port "$(cat "$cluster/port")" \
    --tls-cert-file server.crt --tls-private-key-file server.key \
    --token-auth-file tokens.csv --authorization-mode RBAC --allow-privileged \
    --service-cluster-ip-range "$service_range" --enable-aggregator-routing \
    --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
    --service-account-issuer https://kubernetes.default.svc "${@:2}"
}

run_controllers() {
  "$1" kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port 0 \
    --service-account-private-key-file accounts.key --root-ca-file ca.crt \
    --flex-volume-plugin-dir "$cluster/volume-plugins" --kube-api-qps 200 --kube-api-burst 400
}

run_loopback_api() {
  # The `kubernetes` Service may not have a loopback endpoint, and no Pod is there to use one.
  run_api spawn_in_cluster --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none
  await_api
}

require_control_plane_mode() {
  local mode
  mode=$(cluster_mode)
  [ "$mode" = control-plane ] || die "$name is in $mode mode; this needs: sandbox up $name --no-node"
}

stop_api() {
  require_control_plane_mode
  stop "$cluster/kube-apiserver.pid"
}

start_api() {
  require_control_plane_mode
  is_running "$cluster/kube-apiserver.pid" || run_loopback_api
}
