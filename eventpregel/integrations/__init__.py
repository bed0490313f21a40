"""Optional bridges to other libraries, each loaded on first use."""
