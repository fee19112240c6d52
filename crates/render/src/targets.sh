#!/bin/sh
# Runs the scripts that it is given, and then prints what they left in artifacts/.
export HOME="$TOWPATH_WORK"
mkdir "$HOME/build" && cd "$HOME/build" || exit
cp -RL "$TOWPATH_FILES/build/." . && chmod -R u+w . && mkdir -p artifacts || exit
trap 'trap "" TERM; kill -TERM 0; wait; exit 143' TERM
status=0
for script; do
  echo "== $script"
  "$TOWPATH_FILES/bundle/$script" &
  wait $! || { status=$? && echo "$script failed" && break; }
done
set -- artifacts
[ ! -d "$TOWPATH_CHART_NAME/artifacts" ] || set -- "$@" "$TOWPATH_CHART_NAME/artifacts"
if [ -n "$(find "$@" -type f)" ] && tar czf ../artifacts.tgz "$@"; then
  echo
  if [ "$(wc -c <../artifacts.tgz)" -gt 4194304 ]; then
    echo "The artifacts are over the limit of 4 MiB, and are not kept."
  else
    base64 <../artifacts.tgz | sed 's/^/::towpath-artifacts::/'
  fi
fi
exit "$status"
