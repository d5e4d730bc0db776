"""A DIN-family model's logits for one history and many candidates. The model itself is the definition."""
