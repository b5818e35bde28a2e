"""Images with positions and roles, one reader a format."""
