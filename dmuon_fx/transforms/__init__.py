"""The built-in transforms, one idea a file."""
