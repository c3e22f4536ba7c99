#!/bin/sh
# The program that the Helm chart's pods run.
#   node-agent run      Installs gpushim on the node and labels the node. Both are undone when the
#                       DaemonSet is deleted, but not when its pod is only replaced.
#   node-agent remove   Deletes the DaemonSet, and waits until it is gone.
# shellcheck disable=SC2016 # single-quoted text is expanded by the node's shell or by jq
# shellcheck disable=SC2153 # the upper-case variables are set in the pod's spec
set -eu

account=/var/run/secrets/kubernetes.io/serviceaccount
daemonset=/apis/apps/v1/namespaces/$(cat $account/namespace)/daemonsets/$DAEMONSET
# A directory on the node, with backups of the replaced files and markers for the install's progress.
state=/var/lib/gpushim/chart
features=/etc/kubernetes/node-feature-discovery/features.d/gpushim-labels

api() {
  path=$1
  shift
  case $KUBERNETES_SERVICE_HOST in
  *:*) server=[$KUBERNETES_SERVICE_HOST] ;;
  *) server=$KUBERNETES_SERVICE_HOST ;;
  esac
  # The token goes through standard input, because every process on the node can read curl's arguments.
  echo "Authorization: Bearer $(cat $account/token)" |
    curl -sS --fail --max-time 20 --cacert $account/ca.crt -H @- "$@" \
      "https://$server:$KUBERNETES_SERVICE_PORT$path"
}

on_node() {
  PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin nsenter -t 1 -m -- "$@"
}

# put PATH MODE: atomically writes standard input to PATH on the node. The first call for a path
# makes a backup of the file that was there.
put() {
  on_node sh -ec '
    saved=$3/before/${1##*/}
    mkdir -p "$3/before" "${1%/*}"
    if [ ! -e "$saved.path" ]; then
      if [ -e "$1" ]; then cp -p "$1" "$saved"; fi
      echo "$1" >"$saved.path"
    fi
    cat >"$1.new" && chmod "$2" "$1.new" && mv "$1.new" "$1"' sh "$1" "$2" $state
}

# put_back NAME: undoes `put` for the file with this base name. It does nothing if `put` never wrote
# that file.
put_back() {
  on_node sh -ec '
    [ -e "$1.path" ] || exit 0
    path=$(cat "$1.path")
    if [ -e "$1" ]; then mv "$1" "$path"; else rm -f "$path"; fi
    case $path in /etc/*) rmdir "${path%/*}" 2>/dev/null || true ;; esac
    rm "$1.path"' sh "$state/before/$1"
}

# configure install|uninstall OPTION...: runs that gpushimctl command on the node, and restarts the
# engine if its configuration changed.
configure() {
  set -- "$BIN_DIR/gpushimctl" "$@" "$ENGINE" ${ENGINE_CONFIG:+--config "$ENGINE_CONFIG"}
  changed=$(on_node "$@" --dry-run --json | jq 'any(.changed != [])')
  # If this pod is killed before the restart, the marker tells the next pod to restart the engine.
  if [ "$changed" = true ]; then on_node touch $state/restart; fi
  on_node "$@"
  on_node test -e $state/restart || return 0
  case $ENGINE in
  k3s) usual='systemctl restart "$(systemctl is-active -q k3s && echo k3s || echo k3s-agent)"' ;;
  *) usual="systemctl restart $ENGINE" ;;
  esac
  on_node sh -c "${RESTART:-$usual}"
  on_node rm $state/restart
}

# label JSON: sets these labels on the node, and removes the others that this script added earlier.
# A label that the node already had is never removed.
label() {
  case $LABELS in
  nfd) printf %s "$1" | jq -r 'to_entries[] | "\(.key)=\(.value)"' | put $features 644 ;;
  api)
    node=$(api "/api/v1/nodes/$NODE") || return
    patch=$(printf %s "$node" | jq -c --argjson wanted "$1" '
      (.metadata.annotations["gpushim/labels"] // "" | split(",")) as $ours
      | (.metadata.labels // {}) as $now
      | [$wanted | keys[] | select(. as $key | $now[$key] == null or ($ours | index($key)))] as $mine
      | {metadata: {
          labels: (($ours | map({key: ., value: null}) | from_entries) + $wanted),
          annotations: {"gpushim/labels": (if $mine == [] then null else $mine | join(",") end)}}}')
    api "/api/v1/nodes/$NODE" -X PATCH -H 'Content-Type: application/merge-patch+json' -d "$patch" >/dev/null
    ;;
  esac
}

set_up() {
  # Check that the configuration parses before it is copied to the node. gpushimctl reads a copy,
  # because the kubelet gives a ConfigMap's directory a mode that lets everyone write.
  mkdir -p /etc/gpushim
  cat /config/config.toml >/etc/gpushim/config.toml
  gpushimctl explain --gpus none >/dev/null
  for program in gpushimctl gpushim; do put "$BIN_DIR/$program" 755 <"$(command -v $program)"; done
  set -- --name "$NAME"
  [ "$DEFAULT" != true ] || set -- "$@" --default
  if ! on_node "$BIN_DIR/gpushimctl" install "$ENGINE" "$@" ${ENGINE_CONFIG:+--config "$ENGINE_CONFIG"} --dry-run; then
    # A pod that keeps failing never runs tear_down. Remove the copied files now, unless an earlier
    # install still needs them.
    on_node test -e $state/installed || remove_files
    exit 1
  fi
  on_node touch $state/installed
  if [ -s /config/config.toml ]; then put /etc/gpushim/config.toml 644 </config/config.toml; else put_back config.toml; fi
  [ "$LABELS" = nfd ] || put_back gpushim-labels
  configure install "$@"
}

remove_files() {
  for name in config.toml gpushim gpushimctl; do put_back $name; done
  on_node sh -c 'rm -rf "$1" /run/gpushim; rmdir "${1%/*}" 2>/dev/null || true' sh $state
}

tear_down() {
  # Uninstall only if the DaemonSet is being deleted. If the API server does not answer, a reboot is
  # more likely than a deletion.
  [ -n "$(api "$daemonset" | jq -r '.metadata.deletionTimestamp // ""')" ] || return 0
  configure uninstall
  [ "$LABELS" != api ] || label '{}'
  put_back gpushim-labels
  # The engine stops a container through the runtime that started it, so gpushim must stay while any
  # container uses it.
  if on_node sh -c 'grep -qsx "$1" /run/containerd/*/*/*/runtime /run/k3s/containerd/*/*/*/runtime ||
      [ -n "$(ls /run/gpushim-crio 2>/dev/null)" ]' sh "$BIN_DIR/gpushim"; then
    echo "containers still run through $BIN_DIR/gpushim, so it and its configuration stay"
    return
  fi
  remove_files
}

case $1 in
run)
  rm -f /tmp/ready
  trap 'tear_down; exit' TERM
  set_up
  touch /tmp/ready
  # Keep the labels current, because the driver may be loaded later and RDMA ports go up and down.
  while :; do
    if found=$(on_node "$BIN_DIR/gpushimctl" labels --json) && [ "$found" != "${applied-}" ]; then
      label "$found" && applied=$found
    fi
    sleep 30 &
    wait $!
  done
  ;;
remove)
  api "$daemonset" -X DELETE -H 'Content-Type: application/json' -d '{"propagationPolicy":"Foreground"}' >/dev/null || true
  until [ "$(api "$daemonset" -o /dev/null -w '%{http_code}' 2>/dev/null)" = 404 ]; do sleep 1; done
  ;;
esac
