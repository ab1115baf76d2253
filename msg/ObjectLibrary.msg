# The objects that are being looked for.
ObjectShape[] objects
