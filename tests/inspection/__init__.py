"""What an operator can ask the broker: status, findings, lists and reasons."""
