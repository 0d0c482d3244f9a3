#!/bin/sh
# Makes a Debian root that has only apt and sudo, and installs belljar there as a user would.
# It runs as root, in mount and PID namespaces of its own.
set -eu
method=$1 toolchain=$2 install_from=$3 home=$4

top=$(mktemp -d /var/tmp/belljar-fresh-XXXXXX)
trap 'rm -rf --one-file-system "$top"' EXIT
root=$top/root
# shellcheck disable=SC1091
suite=$(. /etc/os-release && echo "$VERSION_CODENAME")
# shellcheck disable=SC2016
sources=$(apt-get indextargets --format '$(REPO_URI) $(RELEASE)' 'Origin: Debian' 'Component: main' | sort -u | sed 's/.*/deb & main/')
apt-config dump --format '%f "%v";%n' Acquire::http Acquire::https Acquire::Check-Date Acquire::Check-Valid-Until >"$top/apt.conf"
echo "$sources" | mmdebstrap --quiet --variant=minbase --include=sudo,ca-certificates --aptopt="$top/apt.conf" "$suite" "$root" -
chroot "$root" useradd --create-home --skel /dev/null --shell /bin/sh new 2>/dev/null

# Copy the host's package manager settings, and the certificates that its mirrors may need.
copy_in() { if [ -e "$1" ]; then mkdir -p "$(dirname "$root$2")" && cp -RLT "$1" "$root$2"; fi; }
for path in /etc/resolv.conf /etc/pip.conf /etc/npmrc /usr/local/share/ca-certificates; do copy_in $path $path; done
copy_in "$home/.cargo/config.toml" /.cargo/config.toml
printf '127.0.0.1 localhost %s\n' "$(uname -n)" >"$root/etc/hosts"
chroot "$root" update-ca-certificates >/dev/null

case $method in
deb) cp "$install_from" "$root/srv/belljar.deb" ;;
tarball) cp "$install_from" "$root/srv/belljar.tar.gz" ;;
*)
    git -c safe.directory='*' clone --quiet --no-local "$install_from" "$root/srv/belljar"
    chroot "$root" chown -R new /srv/belljar
    mkdir "$root/opt/rust"
    ;;
esac
printf '#!/bin/sh\nexit 101\n' | install -m 755 /dev/stdin "$root/usr/sbin/policy-rc.d"
echo 'new ALL=(ALL) NOPASSWD: ALL' >"$root/etc/sudoers.d/new"

project='mkdir project; cd project'
boot='belljar run -- sh -c "uname -r >release"; cat release'
# shellcheck disable=SC2016
case $method in
deb) steps="sudo apt-get update -qq; sudo apt-get install -qqy /srv/belljar.deb >/dev/null; sudo rm /etc/sudoers.d/new
    $project; $boot; grep -q belljar release
    test -s /usr/share/man/man1/belljar-run.1.gz; test -s /usr/share/bash-completion/completions/belljar" ;;
tarball) steps="mkdir .local; tar -xf /srv/belljar.tar.gz -C .local --strip-components=1; belljar setup --yes
    $project; $boot; grep -q belljar release" ;;
cargo) steps="sudo apt-get update -qq; sudo apt-get install -qqy --no-install-recommends gcc libc6-dev >/dev/null
    cargo install --quiet --locked --git file:///srv/belljar belljar; rm -rf /srv/belljar/*; belljar setup --yes
    $project; $boot" ;;
readme) steps='sudo apt-get update -qq; sudo apt-get install -qqy --no-install-recommends gcc libc6-dev >/dev/null
    cd /srv/belljar; cargo xtask run-vm -- uname -a; cargo xtask test' ;;
esac

# Use pivot_root: after a plain chroot, Linux would refuse to create the user namespaces that some
# tests need.
export root toolchain steps
# shellcheck disable=SC2016
unshare --mount sh -euc '
    mount --bind "$root" "$root"
    cd "$root"
    [ ! -d opt/rust ] || mount --bind -o ro "$toolchain" opt/rust
    mount -t proc proc proc
    mount -t tmpfs -o mode=755 dev dev
    mkdir dev/pts dev/shm
    for name in null zero full random urandom tty kvm; do [ ! -e /dev/$name ] || cp -a /dev/$name dev; done
    mount -t devpts -o newinstance,ptmxmode=666 pts dev/pts
    mount -t tmpfs shm dev/shm
    ln -s pts/ptmx /proc/self/fd dev
    ln -s fd/0 dev/stdin; ln -s fd/1 dev/stdout; ln -s fd/2 dev/stderr
    mount --bind -o ro /sys sys
    pivot_root . mnt
    umount --lazy /mnt
    cd /home/new
    exec setpriv --reuid=new --regid=new --init-groups env -i HOME=/home/new USER=new \
        PATH=/home/new/.local/bin:/home/new/.cargo/bin:/opt/rust/bin:/usr/bin:/bin sh -exc "$steps"'
