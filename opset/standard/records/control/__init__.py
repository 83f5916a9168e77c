"""The records of operators that repeat or choose: recurrent layers, control flow and sequences."""
