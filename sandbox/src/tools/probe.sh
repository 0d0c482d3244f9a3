# Lists the versions of a tool that the image has, and that apt offers. scripts.rs sets the variables.
# shellcheck shell=sh disable=SC2154
set -eu
has() { command -v "$1" >/dev/null; }
offered() {
    LC_ALL=C apt-cache policy "$packages" |
        awk '/^[^ ]/ { sub(":$", ""); name = $0 } $1 == "Candidate:" { print name, $2 }' | grep .
}
mkdir -p "${report%/*}"
: >"$report"
if has "$command"; then
    echo "- $(sh -c "$version" | tr '\n' ' ')" >>"$report"
fi
# Of a single package, the image can only have the version that it has.
if has apt-get && [ -n "$packages" ] && { ! has "$command" || [ "${packages#^}" != "$packages" ]; }; then
    offered >>"$report" || { apt-get update && offered >>"$report"; } || true
    apt-get clean
fi
