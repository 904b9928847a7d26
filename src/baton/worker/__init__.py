"""An engine on the wire."""
