"""One set of instances from the views of several cameras."""
