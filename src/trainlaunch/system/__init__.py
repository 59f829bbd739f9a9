"""The operating system: init, signals, processes, output and other programs."""
