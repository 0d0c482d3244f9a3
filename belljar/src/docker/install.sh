#!/bin/sh
# Installs the distribution's Docker, unless the image has one.
set -eu
if command -v dockerd >/dev/null; then exit 0; fi
if ! command -v apt-get >/dev/null; then
    echo 'This image has neither dockerd nor apt. Use an image that has one of them.' >&2
    exit 1
fi
export DEBIAN_FRONTEND=noninteractive
install() {
    # Newer releases have the client and its builder in packages of their own.
    apt-cache pkgnames docker- | grep -x -e docker-cli -e docker-buildx |
        xargs apt-get install -y --no-install-recommends docker.io iptables
}
# The image's own package lists may be missing or out of date.
install || { apt-get update && install; }
apt-get clean
