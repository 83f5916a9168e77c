"""What the graph layer knows of loops, branches and sequences, and how it simplifies them."""
