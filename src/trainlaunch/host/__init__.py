"""Runs any Plan on this host: the life cycle decides, and the machine does the I/O."""
