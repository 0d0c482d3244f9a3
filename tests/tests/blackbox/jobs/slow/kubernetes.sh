#!/bin/sh
# Applies the manifests in $1 to a new API server, and then two that it has to refuse.
set -eu
PATH=$PATH:/usr/sbin
ip link set lo up
openssl genrsa -out accounts.key 2048
echo 'made-up,admin,1,system:masters' >tokens.csv

etcd --data-dir etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
    --listen-peer-urls http://127.0.0.1:2380 >etcd.log 2>&1 &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certificates --token-auth-file tokens.csv \
    --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none \
    --service-cluster-ip-range 192.0.2.0/24 --service-account-issuer https://issuer.test \
    --service-account-key-file accounts.key --service-account-signing-key-file accounts.key >server.log 2>&1 &
server=$!

k() { kubectl --server https://127.0.0.1:6443 --certificate-authority certificates/apiserver.crt --token made-up "$@"; }
until k get --raw /readyz >/dev/null 2>&1; do
    kill -0 "$server" || { tail etcd.log server.log >&2 && exit 1; }
    sleep 2
done

apply() { k apply --validate=strict --warnings-as-errors "$@"; }
apply -f "$1/namespace.yaml" -f "$1/job.yaml" -f "$1/runner.yaml"
for mistake in s/replicas:/replica:/ 's/Escalation: false/Escalation: true/'; do
    if sed "$mistake" "$1/runner.yaml" | apply -f - >&2; then exit 1; fi
done
