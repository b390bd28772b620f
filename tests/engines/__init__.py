"""What capq reads of each engine and does about it, against mock engines."""
