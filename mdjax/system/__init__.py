"""Devices, hosts, runtime setup, atomic writes, logging and profiling."""
