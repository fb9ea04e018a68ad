"""`SparseMask`, and the tracing of score functions."""
