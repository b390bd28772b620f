"""What the broker and its clients share. Private: other programs use `capq.v1` or `capq.client`."""
