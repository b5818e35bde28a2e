"""Find, decode, resize and batch. Nothing else opens an image."""
