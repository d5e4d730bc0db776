"""The weighted sum of each sequence and partition, with or without a softmax."""
