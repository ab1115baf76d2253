"""The waldo command."""
