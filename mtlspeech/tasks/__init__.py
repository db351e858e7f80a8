"""Task types: what is learned from a kind of label, and how it is predicted and scored."""
