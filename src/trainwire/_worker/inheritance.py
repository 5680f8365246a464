"""The variables that carry a pin into a process, and into every Python that it starts."""

from __future__ import annotations

import os

from trainwire._boot import _trainwire_hooks, _trainwire_nccl, _trainwire_torch
from trainwire._net.pin import Pin
from trainwire._ports import preload_variables, rules_variable, tunnel_variable

# Holds the TF_CONFIG that was measured, so that `connect()` can tell whether the script has set another.
DONE_VARIABLE = "TRAINWIRE_CONNECTED"


def inherited_variables(pin: Pin, tf_config: str, doubt: str = "") -> dict[str, str]:
    """With a `doubt`, a process whose first Gloo group does not form in time prints it and exits."""
    variables = {**pin.variables, DONE_VARIABLE: tf_config}
    if confinement := pin.confinement:
        variables |= rules_variable(confinement.ips, confinement.ports, confinement.detours)
        variables |= preload_variables(os.environ)
    if pin.tunnelled:
        variables |= tunnel_variable(pin.ips[0], pin.tunnelled) | preload_variables(os.environ)
    if pin.expects_fabric:
        variables[_trainwire_nccl.FABRIC_VARIABLE] = "1"
    if doubt:
        variables[_trainwire_torch.DOUBT_VARIABLE] = doubt
    if interfaces := pin.variables.get("GLOO_SOCKET_IFNAME"):
        variables[_trainwire_torch.GLOO_VARIABLE] = f"{interfaces}={','.join(pin.ips)}"
    if pin.ips:
        variables[_trainwire_hooks.ADDRESS_VARIABLE] = pin.ips[0]
        search_path = [os.path.dirname(_trainwire_hooks.__file__), os.environ.get("PYTHONPATH", "")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    return variables
