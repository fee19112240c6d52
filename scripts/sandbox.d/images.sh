# shellcheck shell=bash
# Images for the node. A real node has no network to pull from, so they are made from Debian's busybox.

base_image=docker.io/library/busybox:1.35
idle_command='["sh", "-c", "trap exit TERM INT; sleep 2147483647 & wait"]'

load_image() {
  local mode image pattern='^[[:alnum:]][-[:alnum:]._/:]*$'
  mode=$(cluster_mode)
  [[ $1 =~ $pattern ]] || die "'$1' is not an image name"
  [ $# = 1 ] || [ -d "$2" ] || die "$2 is not a folder"
  image=$(full_image_name "$1")
  case $mode in
    node) load_node_image "$image" "${2:-}" ;;
    kind) load_kind_image "$image" "${2:-}" ;;
    *) say "$name has no node, so $1 was not loaded" ;;
  esac
}

# The name that the kubelet will ask containerd for.
full_image_name() {
  local image=$1
  [[ ${image##*/} == *:* ]] || image=$image:latest
  [[ $image == */* ]] || image=library/$image
  case ${image%%/*} in
    *[.:]* | localhost) echo "$image" ;;
    *) echo "docker.io/$image" ;;
  esac
}

load_node_image() { image_archive "$@" | import_image on_own_node; }

# import_image [COMMAND_PREFIX]
import_image() { "$@" ctr --namespace k8s.io images import - >/dev/null; }

# image_archive IMAGE [FOLDER]: prints what `docker save` would.
image_archive() (
  umask 022
  local work applet architecture digest
  work=$(mktemp -d "$cluster/image.XXXXXX")
  mkdir -p "$work"/root/{bin,etc,tmp}
  chmod 1777 "$work/root/tmp"
  install -m 755 "$(static_busybox)" "$work/root/bin/busybox"
  for applet in $("$work/root/bin/busybox" --list); do
    [ "$applet" = busybox ] || ln -s busybox "$work/root/bin/$applet"
  done
  printf 'root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n' >"$work/root/etc/passwd"
  printf 'root:x:0:\nnobody:x:65534:\n' >"$work/root/etc/group"
  # --remove-destination, or a file named like an applet would be written through its link.
  [ -z "${2:-}" ] || cp -a --remove-destination "$2/." "$work/root/"
  # A folder from mktemp would bring its mode, and shut out containers that are not root.
  chmod 755 "$work/root"
  tar -C "$work/root" --owner 0 --group 0 -cf "$work/layer.tar" .

  architecture=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
  digest=$(sha256sum <"$work/layer.tar" | cut -c 1-64)
  cat >"$work/config.json" <<JSON
{"architecture": "$architecture", "os": "linux", "rootfs": {"type": "layers", "diff_ids": ["sha256:$digest"]},
 "config": {"Env": ["PATH=/usr/local/bin:/usr/bin:/bin"], "Cmd": $idle_command}}
JSON
  printf '[{"Config": "config.json", "RepoTags": ["%s"], "Layers": ["layer.tar"]}]' "$1" >"$work/manifest.json"
  tar -C "$work" -cf - manifest.json config.json layer.tar
  rm -rf "$work"
)
