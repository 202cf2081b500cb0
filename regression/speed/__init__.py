"""The measurements of `steering speed`."""
