"""The plain records that every layer shares."""
