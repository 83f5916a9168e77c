"""What all operators share: records, types, sizes, errors, the builder and the machine's limits."""
