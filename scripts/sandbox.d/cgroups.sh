# shellcheck shell=bash
# The node's cgroups. The file `cgroups` lists each one before it is made, for `down`.

has_cgroup_v2() { [ -e /sys/fs/cgroup/cgroup.controllers ]; }

# Prints the controllers that the kubelet needs and that a new cgroup would lack.
missing_controllers() {
  local controller
  for controller in cpu cpuset memory pids; do
    if has_cgroup_v2; then
      grep -qw "$controller" /sys/fs/cgroup/cgroup.subtree_control
    else
      [ -d "/sys/fs/cgroup/$controller" ]
    fi || printf ' %s' "$controller"
  done
}

enter_cgroups() {
  # In v2 a cgroup with processes, as the caller's is, cannot hand controllers on: start from the top.
  if has_cgroup_v2; then
    enter_cgroup /sys/fs/cgroup
    return
  fi
  # In v1, children of the caller's cgroups keep Pods under its limits.
  local controller path mount
  while IFS=: read -r _ controller path; do
    controller=${controller#name=}
    mount=/sys/fs/cgroup/${controller:-unified}
    [ -e "$mount/cgroup.procs" ] || continue
    # A container may have its own cgroup mounted as the top.
    [ -d "$mount$path" ] || path=
    enter_cgroup "$mount${path%/}"
  done <<<"$(cat /proc/self/cgroup)"
}

enter_cgroup() {
  local parent=$1 child=$1/$label file
  echo "$child" >>"$cluster/cgroups"
  mkdir -p "$child"
  if ! has_cgroup_v2 && [ -e "$parent/cpuset.mems" ]; then
    for file in cpuset.cpus cpuset.mems; do cat "$parent/$file" >"$child/$file"; done
  fi
  echo $$ >"$child/cgroup.procs"
}

# Inside the namespaces: makes the node's cgroups look like the top.
mount_cgroups() {
  local mounts folder options controller
  if has_cgroup_v2; then
    # The kernel will not mount a file system directly over itself.
    mount -t tmpfs tmpfs /sys/fs/cgroup
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    mkdir /sys/fs/cgroup/init
    echo $$ >/sys/fs/cgroup/init/cgroup.procs
    for controller in $(</sys/fs/cgroup/cgroup.controllers); do
      echo "+$controller" >/sys/fs/cgroup/cgroup.subtree_control
    done
    return
  fi
  mounts=$(awk '$3 == "cgroup" { print $2, $4 }' /proc/mounts)
  mount -t tmpfs tmpfs /sys/fs/cgroup
  while read -r folder options; do
    mkdir -p "$folder"
    mount -t cgroup -o "$options" cgroup "$folder"
  done <<<"$mounts"
}

remove_cgroups() {
  [ -e "$cluster/cgroups" ] || return 0
  retry 60 remove_empty_cgroups || die "could not remove the cgroups listed in $cluster/cgroups"
}

remove_empty_cgroups() {
  local folder
  while read -r folder; do
    [ ! -d "$folder" ] || find "$folder" -depth -type d -exec rmdir {} + || return
  done <"$cluster/cgroups"
}
