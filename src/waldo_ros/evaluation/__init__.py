"""The BOP metrics and UAR."""
