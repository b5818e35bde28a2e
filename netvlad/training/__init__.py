"""Weakly supervised training through Lightning."""
