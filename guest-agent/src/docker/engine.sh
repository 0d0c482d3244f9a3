#!/bin/sh
# Starts the Docker engine. The guest agent passes the listening socket as standard input.

# Containers must not inherit the guest agent's protection from the OOM killer.
echo 0 >/proc/self/oom_score_adj

# Docker redirects a published port on every local address, and in a guest all addresses are local.
# Without these rules, `-p 443:443` would capture every outbound HTTPS connection.
if iptables -t nat -N OUTBOUND 2>/dev/null; then
    iptables-restore --noflush <<RULES
*nat
-A OUTBOUND -d 127.0.0.0/8 -j RETURN
-A OUTBOUND -d 198.18.0.0/16 -j RETURN
-A OUTBOUND -j ACCEPT
-I PREROUTING -j OUTBOUND
-I OUTPUT -j OUTBOUND
COMMIT
RULES
fi

# Docker's networks are in 198.18.0.0/16, whose connections are not redirected to the host.
export LISTEN_FDS=1 LISTEN_PID=$$
exec dockerd --host fd:// --bip 198.18.64.1/18 \
    --default-address-pool base=198.18.128.0/17,size=24 3<&0 </dev/null
