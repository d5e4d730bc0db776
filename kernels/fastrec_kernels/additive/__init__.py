"""Additive attention pooling: the sum over i of softmax_i(query · tanh(W x_i + b)) x_i."""
