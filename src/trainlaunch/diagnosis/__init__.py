"""Says what went wrong: reasons, hints, stacks and masking."""
