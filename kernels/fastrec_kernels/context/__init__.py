"""EDIN's score for a key's count, age and category."""
