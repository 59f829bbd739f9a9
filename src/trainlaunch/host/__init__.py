"""Runs any Plan on this host: the policy decides, and the loop around it does the I/O."""
