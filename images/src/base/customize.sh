#!/bin/sh
# mmdebstrap runs this hook last when it builds the `base` image. $1 is the new root directory.
set -eu
root=$1

chroot "$root" useradd --create-home --uid 1000 --shell /bin/bash user
printf '%s\n' 'Defaults !fqdn' 'user ALL=(ALL:ALL) NOPASSWD: ALL' >"$root/etc/sudoers.d/user"
chmod 440 "$root/etc/sudoers.d/user"

# Debian gives this program another name than its own manual does.
if [ -e "$root/usr/bin/fdfind" ]; then
    ln -s ../../bin/fdfind "$root/usr/local/bin/fd"
fi

# The guest's Python is disposable, so `pip install` may change it.
rm -f "$root"/usr/lib/python3*/EXTERNALLY-MANAGED

# mmdebstrap copied these two files from the host.
: >"$root/etc/resolv.conf"
echo belljar >"$root/etc/hostname"

# Replace the bootstrap's apt configuration, which may hold the host's proxies and passwords.
rm -f "$root"/etc/apt/sources.list.d/*
cat "$BELLJAR_WORK/guest-sources.list" >"$root/etc/apt/sources.list"
cat "$BELLJAR_WORK/guest-apt.conf" >"$root/etc/apt/apt.conf.d/99mmdebstrap"
