"""The broker's core alone, in virtual time."""
