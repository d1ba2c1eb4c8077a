"""What a fitted model promises on unseen rows, and the choice of K."""
