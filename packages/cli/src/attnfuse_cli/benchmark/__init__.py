"""The measurements behind `bench`, `compare` and `decode`, and behind the GPU check's tables."""
