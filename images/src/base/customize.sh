#!/bin/sh
# mmdebstrap's last hook for the `base` image. $1 is the new root.
set -eu
root=$1

chroot "$root" useradd --create-home --uid 1000 --shell /bin/bash user
printf '%s\n' 'Defaults !fqdn' 'user ALL=(ALL:ALL) NOPASSWD: ALL' >"$root/etc/sudoers.d/user"
chmod 440 "$root/etc/sudoers.d/user"

# mmdebstrap copied these from the host.
: >"$root/etc/resolv.conf"
echo belljar >"$root/etc/hostname"

# The host's proxies and passwords served the bootstrap, and stay out of the image.
rm -f "$root"/etc/apt/sources.list.d/*
cat "$BELLJAR_WORK/guest-sources.list" >"$root/etc/apt/sources.list"
cat "$BELLJAR_WORK/guest-apt.conf" >"$root/etc/apt/apt.conf.d/99mmdebstrap"
