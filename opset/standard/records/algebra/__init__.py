"""Records of selections, linear algebra, attention and signal processing."""
