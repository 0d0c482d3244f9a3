#!/bin/sh
# Installs the distribution's Docker, unless the image has one.
set -eu
has() { command -v "$1" >/dev/null; }
if has dockerd && has iptables; then exit 0; fi
if ! has apt-get; then
    echo 'This image has neither dockerd nor apt. Use an image that has dockerd and iptables, or apt.' >&2
    exit 1
fi
export DEBIAN_FRONTEND=noninteractive
install() {
    # GitHub's runner image has an engine that lacks only this.
    if has dockerd; then
        apt-get install -y --no-install-recommends iptables
        return
    fi
    # Newer releases have the client and its builder in packages of their own.
    apt-cache pkgnames docker- | grep -x -e docker-cli -e docker-buildx |
        xargs apt-get install -y --no-install-recommends docker.io iptables
}
# The image's own package lists may be missing or out of date.
install || { apt-get update && install; }
apt-get clean
