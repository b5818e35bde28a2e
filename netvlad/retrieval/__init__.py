"""From descriptors to ranked matches: indexes, verification, stored maps and pairs."""
