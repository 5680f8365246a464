"""The check before training: a matrix product on every device, and real all-reduces among the hosts."""
