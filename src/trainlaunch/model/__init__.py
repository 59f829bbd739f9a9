"""The records that every other part speaks in."""
