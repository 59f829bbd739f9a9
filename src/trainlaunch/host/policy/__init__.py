"""All that a host decides, as pure code: ``HostPolicy.handle(event, now)`` gives actions."""
