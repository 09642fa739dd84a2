"""The machine underneath: devices, hosts, signals, atomic files, progress bars, and access to Flax modules."""
