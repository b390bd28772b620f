"""OpenAI's files and batches, for fleets whose engines have no such API."""
