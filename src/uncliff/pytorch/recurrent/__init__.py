"""LSTM and GRU, which are composite operators and so are replaced above autograd."""
