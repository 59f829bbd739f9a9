"""``train report``: reads the hosts' reports on the user's own machine, and shows the job."""
