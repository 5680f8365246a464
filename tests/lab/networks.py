"""Networks and faults as people have them, to be combined."""


def lan(lab, count=2, **link):
    for number in range(1, count + 1):
        lab.plug(lab.host(f"node{number}"), "eth0", "lan", f"10.77.0.{number}/24", **link)
    publish_names(lab)
    return lab.hosts


def second_network(lab, interface="data0", prefix="10.78.0", **link):
    for number, host in enumerate(lab.hosts, 1):
        lab.plug(host, interface, f"sw-{interface}", f"{prefix}.{number}/24", **link)


def publish_names(lab, own=None):
    """With `own`, each host's own name leads to that address instead."""
    for host in lab.hosts:
        rows = [f"{own if own and peer is host else peer.address} {peer.name}" for peer in lab.hosts]
        host.etc("hosts", "\n".join(["127.0.0.1 localhost", *rows]))


def link_local_names(lab):
    """Each host's own name leads to an fe80:: address, as under nss-myhostname, and the network drops IPv6."""
    for number, host in enumerate(lab.hosts, 1):
        host.sh(f"ip addr add fe80::{number}/64 dev eth0")
        host.etc("hosts", f"127.0.0.1 localhost\nfe80::{number} {host.name}")
        host.firewall("meta nfproto ipv6 drop")


def docker_bridge(host):
    host.sh(
        "ip link add docker0 type bridge; ip addr add 172.17.0.1/16 dev docker0;"
        "ip link add inner type veth peer name outer; ip link set outer master docker0;"
        "for link in docker0 inner outer; do ip link set $link up; done"
    )


def silent_dns(lab):
    for host in lab.hosts:
        host.etc("hosts", "127.0.0.1 localhost")
        host.etc("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns")
        host.etc("resolv.conf", f"nameserver {lab.hosts[0].address}\noptions timeout:30")
    lab.hosts[0].sh(
        "nft add table inet dns; nft 'add chain inet dns in { type filter hook input priority -1; }';"
        "nft add rule inet dns in udp dport 53 counter drop"
    )


def hostile(lab, count=2):
    """Can train, but every guess is wrong: docker0, loopback names, unlike interfaces, a dead first address."""
    for number in range(1, count + 1):
        host = lab.host(f"node{number}")
        docker_bridge(host)
        lab.plug(host, f"ens{number}", "lan", f"10.{100 + number}.0.1/32", f"10.77.0.{number}/24")
        host.address = f"10.77.0.{number}"
    publish_names(lab, own="127.0.1.1")
    return lab.hosts


def workers_cut_off(lab):
    _, second, third = lan(lab, 3)
    second.firewall(f"ip saddr {third.address} drop")
    third.firewall(f"ip saddr {second.address} drop")


def only_ports(host, ports, verdict="drop"):
    host.firewall("ct state established,related accept", f"tcp dport {{ {ports} }} accept", verdict)


def few_ports_open(lab, ports="20000-20999", **link):
    """Only these pass, and Ray's own."""
    for host in lan(lab, **link):
        host.ray_options = [
            *("--node-manager-port=6700", "--object-manager-port=6701", "--runtime-env-agent-port=6702"),
            *("--min-worker-port=10002", "--max-worker-port=10999"),
        ]
        only_ports(host, f"6379, 6700-6702, 10002-10999, {ports}")
    return lab.hosts


def behind_nat(lab, same_inside=False, forwarded="29400-29599", **link):
    for number in (1, 2):
        inside = f"192.168.{1 if same_inside else number}"
        router, host = lab.host(f"router{number}", member=False), lab.host(f"node{number}")
        lab.plug(router, "outside", "lan", f"10.77.0.{number}/24", **link)
        lab.plug(router, "inside", f"home{number}", f"{inside}.1/24")
        lab.plug(host, "eth0", f"home{number}", f"{inside}.2/24")
        router.sh(
            "echo 1 >/proc/sys/net/ipv4/ip_forward; nft add table ip nat;"
            "nft 'add chain ip nat pre { type nat hook prerouting priority -100; }';"
            "nft 'add chain ip nat post { type nat hook postrouting priority 100; }';"
            f"nft 'add rule ip nat pre iifname outside tcp dport {{ {forwarded} }} dnat to {inside}.2';"
            "nft add rule ip nat post oifname outside masquerade"
        )
        host.sh(f"ip route add default via {inside}.1")
        host.address = router.address
    return lab.hosts


def routed(lab):
    router = lab.host("router", member=False)
    router.sh("echo 1 >/proc/sys/net/ipv4/ip_forward")
    for number in (1, 2):
        lab.plug(router, f"leg{number}", f"rack{number}", f"10.{number}.0.254/24")
        lab.plug(host := lab.host(f"node{number}"), "eth0", f"rack{number}", f"10.{number}.0.1/24")
        host.sh(f"ip route add default via 10.{number}.0.254")
    return router
