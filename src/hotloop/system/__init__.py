"""Devices, seeds, ranks and optional packages."""
