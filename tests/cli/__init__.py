"""The commands, their settings and their manual, as a person meets them."""
