# Two processes on one machine. trainwire puts its own hosts in that machine's place.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU  # it works on CPUs too
num_machines: 1
num_processes: 2
mixed_precision: "no"
