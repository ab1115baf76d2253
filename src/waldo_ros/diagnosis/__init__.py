"""Why an object was not reported. A cause is named only if a measurement or a corrected search supports it."""
