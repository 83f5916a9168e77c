"""The recurrent layers LSTM, GRU and RNN: their settings, reference, error bound and gradient."""
