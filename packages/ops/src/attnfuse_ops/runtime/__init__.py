"""From a call to a kernel: backends, selection, the memo and the check at first use."""
