"""The machine underneath: devices, hosts, signals, files, logs and progress bars."""
