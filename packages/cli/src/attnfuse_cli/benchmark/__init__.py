"""The measurements behind the `bench` and `compare` commands."""
