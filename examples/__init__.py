"""Applications that use asyncguard. Run them from the root of the repository."""
