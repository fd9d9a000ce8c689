"""The callback and its parts: the only code that knows how SB3 trains."""
