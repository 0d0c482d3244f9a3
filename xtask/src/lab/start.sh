# shellcheck shell=sh
# Runs as root inside the lab: turns it into a host with KVM, then runs "$@".

modprobe kvm-amd
cp /lab/bin/* /usr/local/bin/

# Kernels and images are read from the volume. Whatever belljar adds to the cache goes to the
# lab's own disk.
export XDG_CACHE_HOME=/var/cache/lab
install -d -m 700 "$XDG_CACHE_HOME/belljar"
for entry in /lab/cache/*; do
    case $entry in
    */images | */kernels) ln -s "$entry" "$XDG_CACHE_HOME/belljar/" ;;
    *) cp -R "$entry" "$XDG_CACHE_HOME/belljar/" ;;
    esac
done
if [ -d /lab/belljar-tests ]; then
    cp -R /lab/belljar-tests "$XDG_CACHE_HOME/"
fi

exec "$@"
