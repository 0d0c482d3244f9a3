# Installs a tool, unless the image has it, and reports its version. scripts.rs sets the variables.
# shellcheck shell=sh disable=SC2154,SC2086
set -eu
has() { command -v "$1" >/dev/null; }
source=${provides:+image}
for name in $provides; do has "$name" || source=; done

if [ -n "$source" ]; then
    :
elif [ -n "$run" ]; then
    source=script
    VERSION=$VERSION sh -ec "$run"
elif has apt-get && [ -n "$apt" ]; then
    source=packages
    export DEBIAN_FRONTEND=noninteractive
    # Debian's Java packages fail without this directory, which small images lack.
    mkdir -p /usr/share/man/man1
    install() { apt-get install -y --no-install-recommends $apt; }
    # The image's own package lists may be missing or out of date.
    install || { apt-get update && install; }
    apt-get clean
elif has apk && [ -n "$apk" ]; then
    source=packages
    apk add --no-cache $apk
elif has dnf && [ -n "$dnf" ]; then
    source=packages
    dnf install -y $dnf
    dnf clean all
else
    echo "This image has no $command, and no package manager that offers $tool. Use an image that has one of them." >&2
    exit 1
fi

mkdir -p "${report%/*}"
echo "$source" >"$report"
sh -c "$version" >>"$report"
