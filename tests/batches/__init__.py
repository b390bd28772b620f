"""Files and batches, through the official SDK and real capq processes."""
