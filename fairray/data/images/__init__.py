"""Images: where they lie, how they are decoded, and what is wrong with them."""
