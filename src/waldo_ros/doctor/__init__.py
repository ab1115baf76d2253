"""The checks of `waldo doctor`, and their suggested fixes."""
