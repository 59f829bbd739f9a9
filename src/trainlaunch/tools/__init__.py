"""Commands for the user's own machine. A job needs none of this, and the bundle has none."""
