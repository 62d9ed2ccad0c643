"""Plain data and its JSON. Everything imports this package; it imports no framework."""
