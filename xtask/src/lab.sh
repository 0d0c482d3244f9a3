# shellcheck shell=sh
# Runs as root inside the lab: turns it into a host with KVM, then runs the tests named in "$@".

modprobe kvm-amd
cp /lab/belljar /lab/blackbox /usr/local/bin/

# Kernels and images are read in place. What belljar adds to the cache stays on the lab's disk.
export XDG_CACHE_HOME=/var/cache/lab
install -d -m 700 "$XDG_CACHE_HOME/belljar"
for entry in /lab/cache/*; do
    case $entry in
    */images | */kernels) ln -s "$entry" "$XDG_CACHE_HOME/belljar/" ;;
    *) cp -R "$entry" "$XDG_CACHE_HOME/belljar/" ;;
    esac
done

export BELLJAR_TEST_BINARY=/usr/local/bin/belljar BELLJAR_TEST_VMM=kvm BELLJAR_TEST_PATIENCE=6
# A failure is printed at once, in case the lab freezes later.
exec blackbox --test-threads=1 --nocapture --exact "$@"
