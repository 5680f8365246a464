"""The network core: inventory, probe, choose, explain. It knows no engine and no framework."""
