# shellcheck shell=bash
# Stands in for `enroot start`. Run it in a user and mount namespace, with ROOT and COMMAND...
set -eu
export ENROOT_ROOTFS=$1 ENROOT_PID=$$
shift
work=$(mktemp -d /dev/shm/enroot.XXXXXX)
mount -t tmpfs tmpfs "$work"
export ENROOT_MOUNTS=$work/mounts ENROOT_ENVIRON=$work/environment
cp "$ENROOT_ROOTFS/etc/environment" "$ENROOT_ENVIRON"

mount_lines() {
  local source target kind options
  while read -r source target kind options; do
    [ -n "$source" ] || continue
    printf -v source %b "${source//\\/\\0}"
    printf -v target %b "$ENROOT_ROOTFS${target//\\/\\0}"
    case $options in
    x-create=dir*) mkdir -p "$target" ;;
    x-create=file*) mkdir -p "${target%/*}" && { [ -e "$target" ] || touch "$target"; } ;;
    esac
    mount --no-mtab -t "$kind" -o "$options" "$source" "$target"
  done
}

mount --bind "$ENROOT_ROOTFS" "$ENROOT_ROOTFS"
{
  echo /proc /proc none x-create=dir,rbind
  echo /sys /sys none x-create=dir,rbind
  if [ -n "${ENROOT_RESTRICT_DEV-}" ]; then
    echo tmpfs /dev tmpfs x-create=dir,mode=755
    echo /dev/null /dev/null none x-create=file,bind
  else
    echo /dev /dev none x-create=dir,rbind
  fi
} | mount_lines

: >"$ENROOT_MOUNTS"
for hook in /etc/enroot/hooks.d/*gpushim.sh "${HOME-}"/.config/enroot/hooks.d/*.sh; do
  if [ -x "$hook" ]; then "$hook"; fi
done
mount_lines <"$ENROOT_MOUNTS"

mapfile -t variables < <(grep '=' "$ENROOT_ENVIRON")
cd "$ENROOT_ROOTFS"
pivot_root . tmp
exec env -i PATH=/usr/bin:/bin "${variables[@]}" "$@"
