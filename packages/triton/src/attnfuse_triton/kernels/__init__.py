"""The device code. Each rule of attention is one small function, which every kernel shares."""
