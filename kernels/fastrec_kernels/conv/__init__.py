"""TextCNN: a convolution along each sequence, with bias, ReLU and dropout, and the maximum over time."""
