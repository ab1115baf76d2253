"""File readers and writers. All conversion of units and encodings happens here."""
