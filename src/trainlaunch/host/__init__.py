"""Runs any Plan on this host: processes, their output, their signals and why they failed."""
