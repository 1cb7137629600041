"""Learning from the model's own replies: sampling them, and scoring them."""
