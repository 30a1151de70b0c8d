"""The primitives and their rules. They see arrays only, never a container."""
