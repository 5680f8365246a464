"""Hosts that connect, and are still no good for a job."""


def throttle(host, mbit=20):
    host.sh(f"tc qdisc replace dev eth0 root tbf rate {mbit}mbit burst 64kb latency 50ms")


def corrupt(host):
    """Changes a number in each large packet that it sends, as a faulty card would. The logins are spared."""
    rule = "tcp sport 1024-65535 tcp dport 1024-65535 meta length > 20000 @th,8192,32 set 0x4b4b4b4b"
    host.sh(
        "nft add table ip card; nft 'add chain ip card out { type filter hook output priority 0; }';"
        f"nft 'add rule ip card out oifname eth0 {rule}'"
    )
