"""Records of linear algebra, attention, signal processing, ranking and scattering."""
